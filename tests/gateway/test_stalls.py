import anyio
import pytest

from llm_gateway.service import stalls


def test_only_a_write_that_never_ends_is_a_stall():
    watch, passed = stalls.StallWatch(0.01), []

    async def stream():
        async with watch.guarding():
            await anyio.sleep(0.1)  # the model is slow, not the client
            passed.append("idle")
            with watch:
                await anyio.sleep_forever()

    with pytest.raises(stalls.ClientStalled):
        anyio.run(stream)
    assert passed == ["idle"]
