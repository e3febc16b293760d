"""How the stream between a gateway and a worker is set up."""

from grpclib.config import Configuration

CONNECT_ROUTE = "/llm.worker.v1.Worker/Connect"
HEARTBEAT_SECONDS = 0.5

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
