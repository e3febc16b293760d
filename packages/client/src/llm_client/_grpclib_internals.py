"""All that the client uses of grpclib's private API, which has no public options for keepalive."""

from grpclib.config import Configuration

CONFIGURATION = Configuration(
    # Keepalive needs all five, or it never fires.
    _keepalive_time=15.0,
    _keepalive_timeout=20.0,
    _keepalive_permit_without_calls=True,
    _http2_max_pings_without_data=0,
    _http2_min_sent_ping_interval_without_data=5.0,
    # Room for every stream's window, so that unread streams cannot stall the others.
    http2_connection_window_size=2**30,
    http2_stream_window_size=2**22,
)
