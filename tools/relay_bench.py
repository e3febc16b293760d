"""Measures how many tokens one gateway process relays for each second of its CPU time.

A scripted worker gives every stream one token a step, and waits for the clients to have them all
before the next. So no two tokens of a stream ever share a write.
"""

import argparse
import asyncio
import json
import subprocess
import sys

import numpy as np
import psutil
from grpclib.const import Cardinality, Handler
from grpclib.server import Server, Stream

from llm_proto import wire
from llm_proto.hub.model_files import ModelFiles
from llm_proto.step import Step
from llm_proto.transport import channel
from llm_proto.transport.addresses import Address
from llm_proto.wire import messages

_EVENT = b"data: {"


class Worker:
    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.ids: list[int] = []
        self.stream: Stream[messages.GatewayMessage, messages.WorkerMessage]

    def __mapping__(self) -> dict[str, Handler]:
        types = messages.GatewayMessage, messages.WorkerMessage
        return {channel.CONNECT_ROUTE: Handler(self._connect, Cardinality.STREAM_STREAM, *types)}

    async def _connect(
        self, stream: Stream[messages.GatewayMessage, messages.WorkerMessage]
    ) -> None:
        self.stream = stream
        welcome = messages.Welcome(
            task="generate",
            protocol_version=wire.PROTOCOL_VERSION,
            vocab_size=self.vocab_size,
            max_model_len=2**20,
            pool_tokens=2**20,
        )
        await stream.send_message(messages.WorkerMessage(welcome=welcome))
        await stream.send_message(messages.WorkerMessage(heartbeat=messages.Heartbeat(steps=1)))
        async for message in stream:
            if message.submit is not None:
                verdict = messages.Verdict(request_id=wire.decode_submit(message.submit)[0].id)
                await stream.send_message(messages.WorkerMessage(verdict=verdict))
                self.ids.append(verdict.request_id)

    async def step(self, random: np.random.Generator) -> None:
        ids = np.array(self.ids, np.uint64)
        tokens = random.integers(self.vocab_size // 8, size=len(ids), dtype=np.int32)
        step = Step(ids, tokens, np.zeros(len(ids), np.uint8), np.zeros_like(tokens))
        await self.stream.send_message(messages.WorkerMessage(step=wire.encode_step(step)))


async def measure(model: str, streams: int, steps: int) -> None:
    worker = Worker(ModelFiles(model).read_json("config.json")["vocab_size"])
    listener, server = Address("127.0.0.1", 0).listen(), Server([worker])
    await server.start(sock=listener)
    command = ["serve", model, "--port=0", f"--worker={Address.of(listener)}"]
    gateway = psutil.Popen([sys.executable, "-m", "llm_gateway", *command], stderr=subprocess.PIPE)
    try:
        line = await asyncio.to_thread(
            next, (line for line in gateway.stderr if b'"event": "ready"' in line)
        )
        address = Address.parse(line.decode().split("http://")[1].split("/")[0])
        body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "stream": True})
        headers = f"Host: localhost\r\nContent-Length: {len(body)}\r\n"
        head = f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\n"
        connections = [await asyncio.open_connection(*address) for _ in range(streams)]
        for reader, writer in connections:
            writer.write((head + body).encode())
            await reader.readuntil(b"\r\n\r\n")
        random = np.random.default_rng(0)
        for _ in range(5):
            before = sum(gateway.cpu_times()[:2])
            for _ in range(steps):
                await worker.step(random)
                for reader, _ in connections:
                    await reader.readuntil(_EVENT)
            seconds = sum(gateway.cpu_times()[:2]) - before
            print(f"{streams * steps / seconds:,.0f} tokens a CPU-second")
    finally:
        gateway.kill()
        server.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    asyncio.run(measure(args.model, args.streams, args.steps))


if __name__ == "__main__":
    main()
