"""Measures the KV store's bulk path and memory, or the TTFT of a prompt that it has."""

import secrets
import statistics
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import openai
import psutil
from cluster import SECRET, Gateway, Process, gateway, run_one_of, wait_for

from llm_kvstore.bulk_client import BulkChannel
from llm_kvstore.client import StoreClient
from llm_kvstore.protocol import Deadline
from llm_proto.transport.addresses import Address

_BLOCK, _MEMORY = 2**21, 2**30  # 16 tokens of an 8B model


def bulk(model: str, folder: Path) -> None:
    """One client writes half of the store's memory and reads it back, digests included."""
    flags = "--listen=127.0.0.1:0", f"--memory={_MEMORY}"
    store = Process([sys.executable, "-m", "llm_kvstore", *flags], folder / "log")
    try:
        address = Address.parse(wait_for(lambda: store.events("store ready"))[0]["address"])
        with closing(StoreClient(address, SECRET)) as client:
            wait_for(lambda: client.is_up)
            for name, share_memory in (("Shared memory", True), ("TCP", False)):
                rounds = [_round(BulkChannel(client, _BLOCK, share_memory)) for _ in range(7)]
                (put, get), first = np.median(rounds, axis=0) / 1e9, rounds[0][0] / 1e9
                print(f"{name}: get {get:.2f} GB/s; put {put:.2f}, in the first round {first:.2f}")
        resident = psutil.Process(store.process.pid).memory_info().rss
        print(f"Resident: {resident / _MEMORY:.3f} of --memory")
    finally:
        store.end()


def _round(lane: BulkChannel) -> list[float]:
    lane.blocks[:] = np.random.default_rng().integers(256, size=_BLOCK, dtype=np.uint8)
    count, rates = _MEMORY // 2 // lane.blocks.nbytes, []
    batches = [[secrets.token_bytes(32) for _ in lane.blocks] for _ in range(count)]
    for move in (lane.put, lane.get):
        start = time.perf_counter()
        moved = sum(move(keys, Deadline(60)) for keys in batches)
        rates.append(moved * _BLOCK / (time.perf_counter() - start))
        assert moved == count * lane.capacity
    return rates


def ttft(model: str, folder: Path) -> None:
    """Prompts of 2,000 tokens: computed, then on another worker, then after a restart."""
    prompts = np.random.default_rng().integers(1000, size=(5, 2000)).tolist()
    flags = ["--data-parallel-size=2", "--kvstore=local", f"--kvstore-dir={folder}/kv"]
    with gateway(model, flags, 2, folder / "log") as front:
        for name, other in zip(("Computed", "On another worker"), front.admin(), strict=True):
            front.admin("drain", other["address"])
            _time(name, front, prompts)
            front.admin("add", other["address"])
    with gateway(model, flags, 2, folder / "log") as front:
        _time("After a restart", front, prompts)


def _time(name: str, front: Gateway, prompts: list[list[int]]) -> None:
    client, seconds = openai.OpenAI(base_url=f"{front.url}/v1", api_key="-"), []
    for prompt in [[1], *prompts]:
        time.sleep(1)
        start = time.perf_counter()
        client.completions.create(model="", prompt=prompt, max_tokens=1)
        seconds.append(time.perf_counter() - start)
    print(f"{name}: {statistics.median(seconds[1:]) * 1e3:,.0f} ms")
    time.sleep(1)


if __name__ == "__main__":
    run_one_of(__doc__, bulk, ttft)
