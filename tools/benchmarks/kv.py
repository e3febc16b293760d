"""Measures the KV store's bulk path and memory, or the TTFT of a prompt that it has."""

import secrets
import statistics
import sys
import tempfile
import time
from contextlib import closing

import numpy as np
import psutil
from harness.cli import Args, Script
from harness.client import seconds_for
from harness.servers import SECRET, Gateway, Server, serving, wait_for

from llm_kvstore.bulk_client import BulkChannel
from llm_kvstore.client import StoreClient
from llm_kvstore.protocol import Deadline
from llm_proto.transport.addresses import Address

_BLOCK = 2**21  # 16 tokens of an 8B model


def bulk(args: Args) -> None:
    """Times one client that writes half of the store's memory and reads it back, with digests."""
    memory = args.memory_mib * 2**20
    flags = "--listen=127.0.0.1:0", f"--memory={memory}"
    with closing(Server([sys.executable, "-m", "llm_kvstore", *flags])) as store:
        address = Address.parse(store.wait_for_event("store ready")["address"])
        with closing(StoreClient(address, SECRET)) as client:
            wait_for(lambda: client.is_up)
            for name, share_memory in (("Shared memory", True), ("TCP", False)):
                rounds = [
                    _put_and_get(BulkChannel(client, _BLOCK, share_memory), memory // 2)
                    for _ in range(args.rounds)
                ]
                (put, get), first = np.median(rounds, axis=0) / 1e9, rounds[0][0] / 1e9
                print(f"{name}: get {get:.2f} GB/s; put {put:.2f}, in the first round {first:.2f}")
        resident = psutil.Process(store.process.pid).memory_info().rss
        print(f"Resident: {resident / memory:.3f} of --memory")


def _put_and_get(channel: BulkChannel, size: int) -> list[float]:
    """Returns the bytes a second of each."""
    channel.blocks[:] = np.random.default_rng().integers(256, size=_BLOCK, dtype=np.uint8)
    count, rates = size // channel.blocks.nbytes, []
    if not count:
        sys.exit(f"--memory-mib must be at least {2 * channel.blocks.nbytes // 2**20}.")
    batches = [[secrets.token_bytes(32) for _ in channel.blocks] for _ in range(count)]
    for move in (channel.put, channel.get):
        start = time.perf_counter()
        moved = sum(move(keys, Deadline(60)) for keys in batches)
        rates.append(moved * _BLOCK / (time.perf_counter() - start))
        assert moved == count * channel.capacity
    return rates


def ttft(args: Args) -> None:
    """Times long prompts: computed, then on another worker, then after a restart."""
    shape = args.prompts, args.prompt_tokens
    prompts = np.random.default_rng().integers(1000, size=shape).tolist()
    with tempfile.TemporaryDirectory() as folder:
        flags = "--data-parallel-size=2", "--kvstore=local", f"--kvstore-dir={folder}/kv"
        with serving(args.model, *flags, workers=2) as gateway:
            for name, other in zip(("Computed", "On another worker"), gateway.admin(), strict=True):
                gateway.admin("drain", other["address"])
                _time_prompts(name, gateway, prompts)
                gateway.admin("add", other["address"])
        with serving(args.model, *flags, workers=2) as gateway:
            _time_prompts("After a restart", gateway, prompts)


def _time_prompts(name: str, gateway: Gateway, prompts: list[list[int]]) -> None:
    url, seconds = f"{gateway.url}/v1/completions", []
    for prompt in [[1], *prompts]:  # the first is warm-up
        time.sleep(1)
        seconds.append(seconds_for(url, {"prompt": prompt, "max_tokens": 1}))
    print(f"{name}: {statistics.median(seconds[1:]) * 1e3:,.0f} ms")
    time.sleep(1)


if __name__ == "__main__":
    script = Script(__doc__)
    chosen = script.add_measures(bulk, ttft)
    script.add_model()
    script.add_count("--memory-mib", 1024, "Of the store, in bulk.")
    script.add_count("--rounds", 7, "In bulk.")
    script.add_count("--prompts", 5, "In ttft.")
    script.add_count("--prompt-tokens", 2000, "In ttft.")
    script.run(chosen)
