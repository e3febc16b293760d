"""OpenTelemetry spans, exported by OTLP. The SDK is imported only if there is an endpoint."""

import ipaddress
import os
import re
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import SplitResult, urlsplit

from llm_proto.errors import SetupError

if TYPE_CHECKING:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

Attributes = Mapping[str, str | int | float | list[str]]

# Version ff and ids of zeros are invalid. Only a version after 00 may have more fields.
_TRACEPARENT = re.compile(
    r"(?:(00)|(?!ff|00)[0-9a-f]{2})-(?!0{32})(?P<trace>[0-9a-f]{32})-(?!0{16})[0-9a-f]{16}"
    r"-[0-9a-f]{2}(?(1)|(?:-\S{,99})?)"
)
_FLUSH_SECONDS = 1.0  # all that a collector which is down can add to a shutdown


class TraceContext(NamedTuple):
    """The two headers of a W3C trace context."""

    traceparent: str = ""
    tracestate: str = ""

    @property
    def trace_id(self) -> str | None:
        match = _TRACEPARENT.fullmatch(self.traceparent)
        return match["trace"] if match else None


class Span:
    """A span under way. With tracing off it records nothing, and hands its parent's context on."""

    def __init__(self, context: TraceContext, inner: "trace.Span | None" = None) -> None:
        self.context = context  # for its children
        self._inner = inner if inner is not None and inner.is_recording() else None

    @property
    def is_recording(self) -> bool:
        return self._inner is not None

    def end(
        self,
        attributes: Attributes | None = None,
        error: str | None = None,
        at: float | None = None,
    ) -> None:
        if self._inner is not None:
            from opentelemetry.trace import StatusCode

            self._inner.set_attributes(attributes or {})
            if error is not None:
                self._inner.set_attribute("error.type", error)
                self._inner.set_status(StatusCode.ERROR)
            self._inner.end(None if at is None else _nanoseconds(at))


class Tracer:
    """Starts and exports spans, at times of `time.monotonic`. With no service's name it is off.

    Make it after any fork, since it starts a thread.
    """

    def __init__(self, service: str = "", endpoint: str | None = None) -> None:
        self._provider: TracerProvider | None = None
        if service and (exporter := _exporter(endpoint)):
            from opentelemetry.sdk import resources, trace
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            resource = resources.Resource.create({"process.pid": os.getpid()})
            if str(resource.attributes["service.name"]).startswith("unknown_service"):
                resource = resource.merge(resources.Resource({"service.name": service}))
            self._provider = trace.TracerProvider(resource=resource, shutdown_on_exit=False)
            # Its queue is bounded, and drops spans rather than wait for the collector.
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
            self._tracer = self._provider.get_tracer("throughline")

    @property
    def is_on(self) -> bool:
        return self._provider is not None

    def start(self, name: str, parent: TraceContext, at: float, is_server: bool = False) -> Span:
        if self._provider is None:
            return Span(parent)
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        propagator, headers = TraceContextTextMapPropagator(), dict[str, str]()
        kind = trace.SpanKind.SERVER if is_server else trace.SpanKind.INTERNAL
        context = propagator.extract({k: v for k, v in parent._asdict().items() if v})
        inner = self._tracer.start_span(name, context, kind, start_time=_nanoseconds(at))
        propagator.inject(headers, trace.set_span_in_context(inner))
        return Span(TraceContext(**headers), inner)

    def close(self) -> None:
        """Send what is left, if the collector takes it soon."""
        if self._provider is not None:
            flush = threading.Thread(target=self._provider.shutdown, daemon=True)
            flush.start()
            flush.join(_FLUSH_SECONDS)


def find_collector(endpoint: str | None) -> tuple[str, str | None] | None:
    """Return the OTLP protocol, and the URL unless the environment gives it; or None if off."""
    given = endpoint or _variable("ENDPOINT")
    exporters = re.findall(r"\w+", os.environ.get("OTEL_TRACES_EXPORTER", "").lower()) or ["otlp"]
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if not given or is_disabled or not (endpoint or "otlp" in exporters):
        return None
    try:
        url = urlsplit(given if "://" in given else f"//{given}")
        is_http = url.port == 4318 or url.path.endswith("/v1/traces")
        if not url.hostname or url.scheme not in ("", "grpc", "http", "https"):
            raise ValueError
    except ValueError:
        raise SetupError(
            f"{given!r} is not an OTLP endpoint. Write https://HOST:4317 for gRPC, or "
            "https://HOST:4318/v1/traces; with http:// for no TLS."
        ) from None
    protocol = _variable("PROTOCOL") or ("http/protobuf" if is_http else "grpc")
    if protocol not in ("grpc", "http/protobuf"):
        raise SetupError(
            f"The OTLP protocol {protocol!r} is not supported: use grpc or http/protobuf."
        )
    if protocol == "http/protobuf":
        url = url._replace(path=url.path.rstrip("/") or "/v1/traces")
    if url.scheme in ("", "grpc"):
        return protocol, url._replace(scheme="http" if _is_insecure(url) else "https").geturl()
    return protocol, url.geturl() if endpoint or protocol == "grpc" else None


def _is_insecure(url: SplitResult) -> bool:
    """Tell whether to go without TLS where the scheme does not say.

    TLS is OTLP's default, but grpc:// on loopback needs none.
    """
    if given := _variable("INSECURE").strip().lower():
        return given == "true"
    try:
        return url.scheme == "grpc" and ipaddress.ip_address(url.hostname or "").is_loopback
    except ValueError:
        return url.hostname == "localhost"


def _exporter(endpoint: str | None) -> "SpanExporter | None":
    match find_collector(endpoint):
        case "grpc", url:
            os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # it would write past our logs
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            return over_grpc.OTLPSpanExporter(url)
        case _, url:
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            return over_http.OTLPSpanExporter(url)
    return None


def _variable(name: str) -> str:
    prefix = "OTEL_EXPORTER_OTLP"
    return os.environ.get(f"{prefix}_TRACES_{name}") or os.environ.get(f"{prefix}_{name}", "")


def _nanoseconds(monotonic: float) -> int:
    return time.time_ns() - int((time.monotonic() - monotonic) * 1e9)
