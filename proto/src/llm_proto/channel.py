"""How the fleet's gRPC connections are set up."""

from collections.abc import Awaitable, Callable
from typing import Any

from grpclib import GRPCError, Status
from grpclib.config import Configuration

CONNECT_ROUTE = "/llm.worker.v1.Worker/Connect"
HEARTBEAT_SECONDS = 0.5
# What the codec raises for bytes that are no message, or what a field of the wrong type leads to.
DAMAGE = (ValueError, TypeError, EOFError, AttributeError, AssertionError, OverflowError)

# Keepalive needs all five options, or it never fires.
CONFIGURATION = Configuration(
    _keepalive_time=10.0,
    _keepalive_timeout=20.0,
    _keepalive_permit_without_calls=True,
    _http2_max_pings_without_data=0,
    _http2_min_sent_ping_interval_without_data=5.0,
    # Far above a stream's window, so that one unread stream cannot stall the connection.
    http2_connection_window_size=2**30,
    http2_stream_window_size=2**22,
)


class SizeLimit:
    """grpclib has no limit. It asks for a whole message at once, so this sees the size first."""

    def __init__(self, stream: Any, size: int) -> None:
        self.size = size
        self._receive: Callable[[int], Awaitable[bytes]] = stream._stream.recv_data
        stream._stream.recv_data = self._receive_within

    async def _receive_within(self, size: int) -> bytes:
        if size > self.size:
            message = f"The message is over the limit of {self.size:,} bytes."
            raise GRPCError(Status.RESOURCE_EXHAUSTED, message)
        return await self._receive(size)
