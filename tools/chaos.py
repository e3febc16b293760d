"""Runs mixed streams while workers are killed, frozen and drained at random.

It fails if any stream fails or differs from its undisturbed run, or a block is not free at the end.
With --namespaces, which needs root, each worker has a network namespace, and is also cut off.
"""

import asyncio
import json
import random
import signal
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import aiohttp
from tqdm import tqdm

sys.path.append(str(Path(__file__).parent / "benchmarks"))

from harness.cli import Args, Script, log_folder
from harness.client import Json
from harness.network import namespace
from harness.servers import Gateway, Server, serving, wait_for

_TOPICS = ("tides", "bread", "chess", "the moon", "bees", "trains", "café culture", "東京")
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 40}, "days": {"type": "integer"}},
    "required": ["city", "days"],
}
_KINDS: list[Json] = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.95},
    {"frequency_penalty": 0.8, "presence_penalty": 0.4, "repetition_penalty": 1.2},
    {"stop": [" and the", ". The"], "min_tokens": 8},
    {"logprobs": True, "top_logprobs": 2},
    {"n": 2},
    {"structured_outputs": {"json": _SCHEMA}},
    {"structured_outputs": {"regex": "[😀-😏é東京]{12}"}},
    {
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": _SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
    },
]


def bodies(count: int, rng: random.Random) -> list[Json]:
    return [
        {
            "messages": [{"role": "user", "content": f"Tell me about {rng.choice(_TOPICS)}."}],
            "max_tokens": rng.randint(16, 64),
            "seed": rng.getrandbits(32),
            "stream": True,
            "stream_options": {"include_usage": True},
            **rng.choice(_KINDS),
        }
        for _ in range(count)
    ]


async def read(http: aiohttp.ClientSession, url: str, body: Json) -> Json:
    """Streams a reply. Returns it in a form that does not depend on how it was cut into chunks."""
    reply: dict[str, Any] = {"error": "the stream was cut"}
    async with http.post(f"{url}/v1/chat/completions", json=body) as response:
        if response.status != 200:
            return {"error": await response.text()}
        async for line in response.content:
            if line.startswith(b"data: [DONE]"):
                del reply["error"]
            chunk = json.loads(line[6:]) if line.startswith(b"data: {") else {}
            if "error" in chunk:
                return chunk
            if usage := chunk.get("usage"):
                reply["usage"] = [usage["prompt_tokens"], usage["completion_tokens"]]
            for choice in chunk.get("choices", ()):
                own = reply.setdefault(str(choice["index"]), {"text": "", "logprobs": []})
                own["text"] += choice["delta"].get("content") or ""
                for call in choice["delta"].get("tool_calls") or ():
                    own["text"] += "".join(call["function"].values())
                own["logprobs"] += (choice.get("logprobs") or {}).get("content") or []
                own["finish_reason"] = choice["finish_reason"]
    return reply


async def run_all(url: str, requests: list[Json], concurrency: int) -> list[Json]:
    room, connector = asyncio.Semaphore(concurrency), aiohttp.TCPConnector(limit=0)

    async def one(body: Json) -> Json:
        async with room:
            reply = await read(http, url, body)
        bar.update()
        return reply

    with tqdm(total=len(requests), disable=None) as bar:
        timeout = aiohttp.ClientTimeout(total=900)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
            return await asyncio.gather(*map(one, requests))


class Worker(Server):
    """A worker at a fixed address, so that the gateway finds it again after a restart."""

    def __init__(self, args: Args, rank: int, stack: ExitStack) -> None:
        self.plug: Callable[[bool], None] | None = None
        prefix: list[str] = []
        if args.namespaces:
            prefix, host, self.plug = stack.enter_context(namespace(rank))
            self.address = f"{host}:50100"
        else:
            with socket.create_server(("127.0.0.1", 0)) as free:
                self.address = f"127.0.0.1:{free.getsockname()[1]}"
        flags = f"--data-parallel-size={args.workers}", f"--data-parallel-rank={rank}"
        command = sys.executable, "-m", "llm_engine.worker", args.model, f"--listen={self.address}"
        super().__init__([*prefix, *command, *flags], args.logs / f"worker{rank}.log")
        stack.callback(self.close)


def inject(fault: str, worker: Worker, gateway: Gateway) -> None:
    """Causes the fault in the worker, and then mends it."""
    if fault in ("kill", "terminate"):
        worker.process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
        worker.process.wait()
        worker.start()
    elif fault == "freeze":
        worker.process.send_signal(signal.SIGSTOP)
        time.sleep(4.5)
        worker.process.send_signal(signal.SIGCONT)
    elif fault == "drain":
        gateway.admin("drain", worker.address)
        time.sleep(1)
        gateway.admin("add", worker.address)
    else:
        assert worker.plug is not None
        worker.plug(False)
        time.sleep(4.5)
        worker.plug(True)


def has_isolated_run(gateway: Gateway) -> bool:
    """Whether a request runs alone. It would be failed, by design, if its worker crashed."""
    before = len(gateway.events("running a request alone"))
    time.sleep(1.5)
    is_isolated = any(worker["isolated"] for worker in gateway.admin())
    return is_isolated or len(gateway.events("running a request alone")) > before


async def run_with_faults(
    args: Args, requests: list[Json], gateway: Gateway, workers: list[Worker]
) -> list[Json]:
    rng, done = random.Random(args.seed), Counter[str]()
    faults = ["kill", "terminate", "freeze", "drain", *["partition"] * args.namespaces]
    replies = asyncio.create_task(run_all(gateway.url, requests, args.concurrency))

    def inject_faults() -> None:
        while not replies.done():
            gateway.wait_for_workers(len(workers))
            time.sleep(rng.uniform(0, 2))
            if (fault := rng.choice(faults)) != "kill" or not has_isolated_run(gateway):
                inject(fault, rng.choice(workers), gateway)
                done[fault] += 1

    await asyncio.to_thread(inject_faults)
    print("Faults:", ", ".join(f"{count} {fault}" for fault, count in done.most_common()))
    return replies.result()


def main(args: Args) -> None:
    args.logs = log_folder(args, "chaos-")
    requests = bodies(args.streams, random.Random(args.seed))
    with serving(args.model, log=args.logs / "undisturbed.log") as calm:
        expected = asyncio.run(run_all(calm.url, requests, args.concurrency))
    with ExitStack() as stack:
        workers = [Worker(args, rank, stack) for rank in range(args.workers)]
        flags = ["--worker", *(worker.address for worker in workers)]
        gateway = stack.enter_context(
            serving(args.model, *flags, workers=len(workers), log=args.logs / "gateway.log")
        )
        replies = asyncio.run(run_with_faults(args, requests, gateway, workers))
        gateway.wait_for_workers(len(workers))
        wait_for(lambda: not any(w["running"] or w["waiting"] for w in gateway.admin()), 30)
        held, handoffs = gateway.held_blocks(), len(gateway.events("handed off"))
        isolated_runs = len(gateway.events("running a request alone"))
    failed = [reply["error"] for reply in expected + replies if "error" in reply]
    differ = [i for i, reply in enumerate(replies) if reply != expected[i]]
    print(f"{len(replies):,} streams, {handoffs:,} handoffs, {isolated_runs:,} runs alone")
    print(f"{len(failed)} failed, {len(differ)} differ, {held} blocks are held")
    for i in differ[:3]:
        print(json.dumps({"request": requests[i], "expected": expected[i], "got": replies[i]}))
    sys.exit(bool(failed or differ or held or not handoffs))


if __name__ == "__main__":
    script = Script(__doc__)
    script.add_model()
    script.add_count("--streams", 1000)
    script.add_count("--concurrency", 48)
    script.add_count("--workers", 3)
    script.add_argument("--seed", type=int, default=0)
    script.add_argument("--namespaces", action="store_true")
    script.add_logs()
    script.run(main)
