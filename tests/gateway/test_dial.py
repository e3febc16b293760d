import asyncio
import socket

import pytest
import uvloop
from grpclib.exceptions import StreamTerminatedError

from llm_gateway.fleet.dial import WorkerDialer


@pytest.mark.parametrize("turns", range(4))
def test_a_port_that_shuts_as_it_is_dialled_is_a_lost_connection(turns):
    """A dying worker's does. Any other error would keep its crash from being counted."""

    async def shut(listener):
        for _ in range(turns):
            await asyncio.sleep(0)
        listener.close()

    async def dial():
        listener = socket.create_server(("127.0.0.1", 0))
        shutting = asyncio.create_task(shut(listener))
        with pytest.raises((ConnectionError, StreamTerminatedError)):
            async with WorkerDialer(listener.getsockname(), None).connect(10):
                pass
        await shutting

    uvloop.run(dial())
