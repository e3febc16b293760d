"""Log set-up for the commands: readable on a terminal, and otherwise a JSON object a line."""

import logging
import sys

import structlog
from structlog.typing import EventDict, Processor

from llm_proto.settings import TelemetrySettings


def configure_logs(settings: TelemetrySettings | None = None) -> None:
    """Set up this process's logs. What libraries log, and Python's warnings, take the same form."""
    settings = settings or TelemetrySettings()
    is_terminal = sys.stderr.isatty()
    processors: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
    ]
    # Neither form shows a traceback's local variables, since users' prompts are among them.
    if settings.log_format == "console" or (settings.log_format == "auto" and is_terminal):
        plain = structlog.dev.plain_traceback
        processors += [
            structlog.processors.TimeStamper("%Y-%m-%d %H:%M:%S", utc=False),
            _escape_controls,
            structlog.dev.ConsoleRenderer(colors=is_terminal, exception_formatter=plain),
        ]
    else:
        processors += [
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ]
    structlog.configure(
        processors,
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        # It writes each line whole, so that those of several processes do not mix.
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_Relay()], force=True)
    logging.captureWarnings(True)


class _Relay(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        details = {"exc_info": record.exc_info} if record.exc_info else {}
        level = min(max(record.levelno // 10 * 10, logging.DEBUG), logging.CRITICAL)
        structlog.get_logger().log(level, record.getMessage(), logger=record.name, **details)


def _escape_controls(_: object, __: str, event: EventDict) -> EventDict:
    """Escape control characters, so that users' text cannot steer a terminal or fake a line."""
    return {
        key: repr(value)[1:-1] if isinstance(value, str) and not value.isprintable() else value
        for key, value in event.items()
    }
