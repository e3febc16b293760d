"""An OpenAI-compatible server whose delays and faults are known."""

import asyncio
import json
import socket
import threading
import time
from typing import NamedTuple

from aiohttp import web


class Seen(NamedTuple):
    at: float
    headers: dict
    body: dict


class ScriptedServer:
    """Takes a byte for a token. `fault` names how to spoil a request, from its number and body."""

    def __init__(self, model, ttft=0.0, itl=0.0, fault=lambda number, body: None):
        self.model, self.ttft, self.itl, self.fault = str(model), ttft, itl, fault
        self.seen, self.running, self.most_running = [], 0, 0
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serve()])

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        self._loop.close()

    async def _serve(self):
        app = web.Application()
        app.router.add_get("/health", self._models)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/completions", self._count)
        app.router.add_post("/v1/chat/completions", self._count)
        runner = web.AppRunner(app, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, self._socket).start()
        await self._stop.wait()
        await runner.cleanup()

    async def _models(self, _):
        return web.json_response({"data": [{"id": self.model}]})

    async def _count(self, request):
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            return await self._answer(request, await request.json())
        finally:
            self.running -= 1

    async def _answer(self, request, body):
        start, number = time.monotonic(), len(self.seen)
        self.seen.append(Seen(start, {k.lower(): v for k, v in request.headers.items()}, body))
        fault = self.fault(number, body)
        if isinstance(fault, int):
            error = {"error": {"message": "scripted"}}
            return web.json_response(error, status=fault, headers={"Retry-After": "1"})
        reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)

        async def send(event):
            await reply.write(f"data: {json.dumps(event)}\n\n".encode())

        count = 0 if fault == "empty" else body.get("max_tokens") or body["max_completion_tokens"]
        for index in range(count):
            await asyncio.sleep(start + self.ttft + index * self.itl - time.monotonic())
            text = self.reply_to(number, count)[index]
            choice = {"delta": {"content": text}} if "messages" in body else {"text": text}
            reason = "length" if index == count - 1 else None
            await send({"choices": [choice | {"index": 0, "finish_reason": reason}]})
            if fault == "error":
                await send({"error": {"message": "scripted"}})
            elif fault == "reset":
                request.transport.abort()
            elif fault == "hang":
                await asyncio.Event().wait()
            if fault in ("reset", "cut"):
                return reply
        prompt = body.get("prompt") or "".join(str(m["content"]) for m in body["messages"])
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        usage["prompt_tokens_details"] = {"cached_tokens": len(prompt) // 4}
        if fault != "no usage":
            await send({"choices": [], "usage": usage})
        await reply.write(b"data: [DONE]\n\n")
        return reply

    @staticmethod
    def reply_to(number, count):
        return f"{number:_>{count}}"[-count:]
