"""Each API key has a prefix cache of its own."""

import asyncio
import itertools

import numpy as np
import pytest

from llm_client import AsyncClient
from llm_gateway.settings import GatewaySettings
from llm_gateway.transport.access import ApiKeys
from llm_proto.errors import SetupError
from llm_proto.media import Media
from llm_proto.request import Request
from llm_proto.sampling import SamplingParams
from tests.models import SMOL
from tests.servers import ADMIN, Gateway, Store, Worker, wait_for

KEYS = "--api-key", "a", "b"
_FIRST_TOKENS = itertools.count(3)


@pytest.fixture(scope="module")
def keyed(worker):
    with Gateway(SMOL, "--worker", worker.address, *KEYS, ADMIN) as gateway:
        yield gateway.ready()


@pytest.fixture
def prompt():
    return [next(_FIRST_TOKENS), *range(10, 49)]


def cached(gateway, key, prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 1} | fields
    status, reply = gateway.call("/v1/completions", body, {"x-api-key": key})
    assert status == 200, reply
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def reset(gateway, key):
    return gateway.call("/reset_prefix_cache", b"", {"authorization": f"Bearer {key}"})[0]


def test_a_key_hits_only_its_own_prefixes_over_http_and_grpc(keyed, gateway, prompt):
    async def over_grpc(key):
        async with AsyncClient(keyed.grpc_address, api_key=key) as client:
            return (await client.complete(prompt, max_tokens=1)).usage.cached_tokens

    assert [cached(keyed, "a", prompt), cached(keyed, "a", prompt)] == [0, 32]
    assert [asyncio.run(over_grpc(key)) for key in "ab"] == [32, 0]
    assert cached(keyed, "b", prompt) == 32
    # Nor can a caller with no key, on the same worker, name a key's cache as its salt.
    salt = ApiKeys(GatewaySettings(api_key=("a",))).caller([("x-api-key", "a")]).tenant
    assert cached(gateway, "", prompt, cache_salt=salt) == cached(gateway, "", prompt) == 0


def test_a_key_empties_only_its_own_cache_and_the_admin_all(keyed, gateway, prompt):
    assert [cached(keyed, key, prompt) for key in "ab"] == [0, 0]
    assert [reset(keyed, "b"), reset(gateway, ""), reset(keyed, "c")] == [200, 200, 401]
    assert [cached(keyed, key, prompt) for key in "ab"] == [32, 0]
    assert reset(keyed, "root") == 200
    assert [cached(keyed, key, prompt) for key in "ab"] == [0, 0]


def test_joined_keys_share_a_cache_that_only_the_admin_may_empty(worker, keyed, prompt):
    flags = "--worker", worker.address, *KEYS, ADMIN, "--share-prefix-cache"
    with Gateway(keyed.model, *flags) as joined:
        assert [cached(joined.ready(), key, prompt) for key in "ab"] == [0, 32]
        assert (reset(joined, "a"), cached(joined, "b", prompt)) == (403, 32)
        assert (reset(joined, "root"), cached(joined, "b", prompt)) == (200, 0)


def test_keys_are_apart_in_the_store_too(tiny):
    prompt = [*range(10, 210)] * 2
    with (
        Store() as store,
        Worker(tiny(), "--kvstore", store.address) as worker,
        Gateway(tiny(), "--worker", worker.address, *KEYS, ADMIN) as gateway,
    ):
        for number, key in enumerate("ab", 1):
            assert cached(gateway.ready(), key, prompt) == 0
            # Each key's 25 blocks are saved anew, beside the steps.
            wait_for(lambda number=number: store.count("written", "memory") == 25 * number)
            assert reset(gateway, "root") == 200


def test_tenants_do_not_share_encoded_images():
    image = Media.of("image", np.zeros((2, 2, 3), np.uint8), 0, 1)
    request = Request(0, np.int32([1]), SamplingParams(), media=(image,))
    digests = [request.for_tenant(tenant).media[0].digest for tenant in "aab"]
    assert digests[0] == digests[1]
    assert len({*digests, image.digest}) == 3


@pytest.mark.parametrize("name", ["THROUGHLINE_API_KEY", "VLLM_API_KEY"])
def test_an_empty_key_does_not_let_everyone_in(monkeypatch, name):
    monkeypatch.setenv(name, " ")
    with pytest.raises(SetupError, match=f"{name} is empty"):
        ApiKeys(GatewaySettings())
    monkeypatch.setenv(name, "from a file\n")
    keys = ApiKeys(GatewaySettings())
    assert (keys.admit([("x-api-key", "from a file")]), keys.admit([])) == (True, False)
