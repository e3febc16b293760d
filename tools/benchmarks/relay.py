"""Measures how many tokens one gateway process relays for each second of its CPU time.

A scripted worker gives every stream one token a step, and waits for the clients to have them all
before the next. So no two tokens of a stream ever share a write.
"""

import asyncio
import json

import numpy as np
import psutil
from harness.cli import Args, Script
from harness.worker import scripted

from llm_proto.transport.addresses import Address

_EVENT = b"data: {"


async def measure(args: Args) -> None:
    async with scripted(args.model) as (gateway, worker):
        process = psutil.Process(gateway.process.pid)
        address = Address.parse(gateway.url.removeprefix("http://"))
        body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "stream": True})
        headers = f"Host: localhost\r\nContent-Length: {len(body)}\r\n"
        head = f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\n"
        connections = [await asyncio.open_connection(*address) for _ in range(args.streams)]
        for reader, writer in connections:
            writer.write((head + body).encode())
            await reader.readuntil(b"\r\n\r\n")
        random = np.random.default_rng(0)
        for _ in range(5):
            before = sum(process.cpu_times()[:2])
            for _ in range(args.steps):
                await worker.step(random)
                for reader, _ in connections:
                    await reader.readuntil(_EVENT)
            if seconds := sum(process.cpu_times()[:2]) - before:
                print(f"{args.streams * args.steps / seconds:,.0f} tokens a CPU-second")
            else:
                print("The round took less than a tick of the CPU's clock. Raise --steps.")
        for _, writer in connections:
            writer.transport.abort()  # or the gateway would wait for their ends


if __name__ == "__main__":
    script = Script(__doc__)
    script.add_model()
    script.add_count("--streams", 256)
    script.add_count("--steps", 200, "In each of five rounds.")
    script.run(lambda args: asyncio.run(measure(args)))
