"""An OTLP receiver, made of OpenTelemetry's own service definition on Google's gRPC server."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.servers import wait_for


class Collector(service.TraceServiceServicer):
    """It listens for gRPC at `grpc_url`, and for HTTP at `http_url`."""

    def __enter__(self):
        self.spans, export = [], self.Export

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if self.path == "/v1/traces":
                    export(pb.ExportTraceServiceRequest.FromString(body))
                self.send_response(200)
                self.end_headers()

        self._grpc = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_url = f"grpc://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._grpc.start()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.http_url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(0).wait()
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, context=None):
        for group in request.resource_spans:
            self.spans += [
                SimpleNamespace(
                    name=span.name,
                    trace_id=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    start=span.start_time_unix_nano,
                    end=span.end_time_unix_nano,
                    is_error=span.status.code == 2,
                    attributes=_values(span.attributes),
                    resource=_values(group.resource.attributes),
                )
                for scope in group.scope_spans
                for span in scope.spans
            ]
        return pb.ExportTraceServiceResponse()

    def trace(self, trace_id, count):
        """Its spans by their start, once there are so many."""

        def found():
            spans = [span for span in self.spans if span.trace_id == trace_id]
            return len(spans) >= count and sorted(spans, key=lambda span: span.start)

        return wait_for(found)


def _values(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}
