"""Overloads a gateway and its worker for 20 minutes, with clients that leave and that stop reading.

It measures capacity, fills the queue so that 2,000 streams are open, offers twice that capacity,
and lets the queue empty. It prints a verdict on each promise, and fails if any is broken.
"""

import argparse
import asyncio
import gc
import itertools
import random
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

import psutil
from cluster import MODEL, Gateway, gateway, wait_for
from soaking.clients import STAYING, TROUBLE, Clients
from soaking.findings import Findings, Sample, Usage, judge
from soaking.health import watching_health
from tqdm import tqdm

from llm_gateway.transport.ports import allow_many_sockets

_SLOTS = 256
_QUEUE_SHARE = 1.3  # of --streams, since not all that wait are streams
_WRITE_SECONDS = 5


class Soak:
    def __init__(self, args: argparse.Namespace, front: Gateway) -> None:
        self._args, self._front = args, front
        self._rng = random.Random(args.seed)
        self._found = Findings(args.streams)
        self._clients = Clients(front.url, args.output_tokens, self._rng, self._found)
        self._processes = {
            "gateway": psutil.Process(front.process.pid),
            "worker": psutil.Process(front.admin()[0]["pid"]),
        }

    def run(self) -> Findings:
        found = self._found
        found.idle = self._usage()
        found.capacity = asyncio.run(self._measure_capacity())
        print(f"Capacity: {found.capacity:.1f} requests/s", flush=True)
        with watching_health(self._front.url, found.health):
            asyncio.run(self._overload())
        with suppress(TimeoutError):
            wait_for(lambda: not self._held_blocks(), 30)
        found.held_blocks, found.final = self._held_blocks(), self._usage()
        found.complaints = self._front.complaints()
        return found

    async def _measure_capacity(self) -> float:
        """With every slot taken. The first third of the time is left out, as warm-up."""

        async def keep_asking() -> None:
            while time.monotonic() < end:
                await self._clients.visit(self._choose(STAYING))

        seconds = self._args.capacity_seconds
        end = time.monotonic() + seconds
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(_SLOTS, self._args.streams)):
                tasks.create_task(keep_asking())
            await asyncio.sleep(seconds / 3)
            before = self._found.ended.total()
            await asyncio.sleep(seconds * 2 / 3)
            served = self._found.ended.total() - before
        if not served:
            sys.exit(f"No request ended in {seconds:g} s. Raise --capacity-seconds.")
        return float(served / (seconds * 2 / 3))

    async def _overload(self) -> None:
        found, rate, seconds = self._found, 2 * self._found.capacity, 60 * self._args.minutes
        room = _QUEUE_SHARE * self._args.streams + min(_SLOTS, self._args.streams)
        # The clients that make trouble come on top, so that those who stay are twice too many.
        kinds = STAYING | TROUBLE
        mixed_rate = rate * sum(kinds.values()) / sum(STAYING.values())
        async with asyncio.TaskGroup() as tasks:
            filling = rate + room / self._args.fill_seconds
            async for _ in self._arrivals(filling, 2 * self._args.fill_seconds):
                if found.refusals:
                    break
                tasks.create_task(self._clients.visit(self._choose(STAYING)))
            print(f"{self._clients.open_streams:,} streams are open", flush=True)
            tasks.create_task(self._sample(seconds))
            began, offered = time.monotonic(), 0
            async for _ in self._arrivals(mixed_rate, seconds):
                tasks.create_task(self._clients.visit(kind := self._choose(kinds)))
                offered += kind in STAYING
            found.offered = offered / (time.monotonic() - began)
            print("Waiting for the queue to empty", flush=True)
            self._clients.give_up_in(60 + 4 * room / found.capacity)

    async def _arrivals(self, rate: float, seconds: float) -> AsyncIterator[None]:
        """Poisson arrivals. One that is late does not put off the others."""
        began = time.monotonic()
        for due in itertools.accumulate(self._rng.expovariate(rate) for _ in itertools.count()):
            if max(due, now := time.monotonic() - began) > seconds:
                return
            if due > now:
                await asyncio.sleep(due - now)
            yield

    async def _sample(self, seconds: float) -> None:
        count = max(round(seconds), 8)
        for _ in tqdm(range(count), unit="s", disable=None):
            await asyncio.sleep(seconds / count)
            self._found.samples.append(Sample(self._clients.open_streams, self._usage()))

    def _choose(self, shares: dict[str, int]) -> str:
        return self._rng.choices([*shares], [*shares.values()])[0]

    def _usage(self) -> dict[str, Usage]:
        usage = dict.fromkeys(self._processes, Usage(0, 0))
        for name, process in self._processes.items():
            with suppress(psutil.NoSuchProcess):  # the gateway's log then says why
                usage[name] = Usage(process.memory_info().rss / 2**20, process.num_fds())
        return usage

    def _held_blocks(self) -> int:
        return sum((w["total_blocks"] or 0) - (w["free_blocks"] or 0) for w in self._front.admin())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--minutes", type=float, default=20, help="Of overload.")
    parser.add_argument("--streams", type=int, default=2000, help="That must be open at once.")
    parser.add_argument("--output-tokens", type=int, default=24, help="Of a reply, on average.")
    parser.add_argument("--capacity-seconds", type=float, default=90)
    parser.add_argument("--fill-seconds", type=float, default=60, help="To fill the queue.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=Path, help="A folder. Default: a new temporary one.")
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[], help="For gateway serve.")
    args = parser.parse_args()
    args.logs = args.logs or Path(tempfile.mkdtemp(prefix="soak-"))
    args.logs.mkdir(parents=True, exist_ok=True)
    print(f"Logs are in {args.logs}", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers end too
    limits = [
        f"--max-num-seqs={min(_SLOTS, args.streams)}",
        f"--max-num-queued-reqs={round(_QUEUE_SHARE * args.streams)}",
        f"--client-write-timeout={_WRITE_SECONDS}",
    ]
    with gateway(args.model, [*limits, *args.flags], 1, args.logs / "gateway.log") as front:
        allow_many_sockets()  # only now, so that the gateway has to see to its own
        gc.freeze()
        verdicts = judge(Soak(args, front).run())
    for verdict in verdicts:
        print(f"{'ok  ' if verdict.is_met else 'MISS'} {verdict.name}: {verdict.figures}")
    sys.exit(not all(verdict.is_met for verdict in verdicts))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
