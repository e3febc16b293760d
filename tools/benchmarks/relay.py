"""Measures how many tokens one gateway process relays for each second of its CPU time.

A scripted worker gives every stream one token a step, and waits for the clients to have them all
before the next. So no two tokens of a stream ever share a write.
"""

import asyncio
import json
from contextlib import ExitStack, closing

import numpy as np
import psutil
from grpclib.const import Cardinality, Handler
from grpclib.server import Server, Stream
from harness.cli import Args, Script
from harness.servers import SECRET, serving

from llm_proto import wire
from llm_proto.hub.model_files import ModelFiles
from llm_proto.step import Step
from llm_proto.transport import channel, trust
from llm_proto.transport.addresses import Address
from llm_proto.wire import messages

_EVENT = b"data: {"


class ScriptedWorker:
    """A worker with no model, which accepts every request and steps when it is told to."""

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
        first = await stream.recv_message()
        assert first is not None
        welcome = messages.Welcome(
            proof=messages.Proof(digest=trust.prove(SECRET, "worker", (first.hello.nonce, b""))),
            worker_id=b"relay",
            block_size=16,
            task="generate",
            protocol_version=wire.PROTOCOL_VERSION,
            vocab_size=self.vocab_size,
            max_model_len=2**20,
            pool_tokens=2**20,
        )
        await stream.send_message(messages.WorkerMessage(welcome=welcome))
        await stream.send_message(messages.WorkerMessage(heartbeat=messages.Heartbeat(steps=1)))
        async for message in stream:
            if message.HasField("submit"):
                verdict = messages.Verdict(request_id=wire.decode_submit(message.submit)[0].id)
                await stream.send_message(messages.WorkerMessage(verdict=verdict))
                self.ids.append(verdict.request_id)

    async def step(self, random: np.random.Generator) -> None:
        ids = np.array(self.ids, np.uint64)
        tokens = random.integers(self.vocab_size // 8, size=len(ids), dtype=np.int32)
        step = Step(ids, tokens, np.zeros(len(ids), np.uint8), np.zeros_like(tokens))
        await self.stream.send_message(messages.WorkerMessage(step=wire.encode_step(step)))


async def measure(args: Args) -> None:
    worker = ScriptedWorker(ModelFiles(args.model).read_json("config.json")["vocab_size"])
    listener, server = Address("127.0.0.1", 0).listen(), Server([worker])
    await server.start(sock=listener)
    with closing(server), ExitStack() as stack:
        # In a thread, since the gateway waits for the worker, which runs on this loop.
        starting = serving(args.model, f"--worker={Address.of(listener)}")
        gateway = await asyncio.to_thread(stack.enter_context, starting)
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
        await asyncio.to_thread(stack.close)


if __name__ == "__main__":
    script = Script(__doc__)
    script.add_model()
    script.add_count("--streams", 256)
    script.add_count("--steps", 200, "In each of five rounds.")
    script.run(lambda args: asyncio.run(measure(args)))
