"""Streams of every kind that a handoff must keep, read in the background."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.servers import PATIENCE, wait_for

FAULTY = "--backend=faulty"
PLUGIN = {"PYTHONPATH": str(Path(__file__).parent / "plugin")}

LONG = {"prompt": "Once upon a time, far away", "max_tokens": 200, "ignore_eos": True, "seed": 1}
_TOOL = {
    "type": "object",
    "properties": {"a": {"type": "string", "minLength": 170}},
    "required": ["a"],
}
KINDS = {
    "greedy": LONG | {"temperature": 0},
    "sampled": LONG | {"top_p": 0.9, "top_k": 50, "logprobs": 2, "echo": True},
    "penalties": LONG | {"frequency_penalty": 1, "presence_penalty": 1, "repetition_penalty": 1.3},
    "choices": LONG | {"n": 3, "min_tokens": 150, "ignore_eos": False, "logit_bias": {256: 4}},
    "characters": LONG | {"structured_outputs": {"regex": "[😀-😏]{49}"}},
    # The stop string is held back over many tokens, and so over a handoff.
    "stop": LONG | {"structured_outputs": {"regex": "[a-e]{20}z{170}[a-e]+"}, "stop": "z" * 170},
    "tool": {
        "messages": [{"role": "user", "content": "Call it."}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": _TOOL}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "max_tokens": 200,
        "seed": 1,
    },
}


class Streams:
    """Each stream's reply, merged so that it does not depend on how it was cut into chunks."""

    def __init__(self, gateway, bodies=KINDS):
        self._started = {name: threading.Event() for name in bodies}
        pool = ThreadPoolExecutor(len(bodies))
        self._replies = {n: pool.submit(self._read, gateway, n, b) for n, b in bodies.items()}
        pool.shutdown(wait=False)

    def under_way(self):
        wait_for(lambda: self.are_done() or all(e.is_set() for e in self._started.values()))
        assert not self.are_done(), self.replies()
        return self

    def are_done(self):
        return all(reply.done() for reply in self._replies.values())

    def replies(self):
        return {name: reply.result(PATIENCE) for name, reply in self._replies.items()}

    def _read(self, gateway, name, body):
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        connection = gateway.send(path, body, {"x-request-id": name})
        response, reply = connection.getresponse(), {}
        assert response.status == 200, response.read()
        for line in response:
            if line.startswith(b"data: {"):
                _merge(reply, json.loads(line[6:]))
                self._started[name].set()
        connection.close()
        return reply


def warm_up(gateway, bodies=KINDS):
    """Compiles the grammars on a worker, so that all kinds of stream then start together."""
    Streams(
        gateway, {n: b | {"max_tokens": 1, "min_tokens": 0} for n, b in bodies.items()}
    ).replies()
    return gateway


def _merge(reply, chunk):
    if "error" in chunk:
        reply["error"] = chunk["error"]["message"]
    if usage := chunk.get("usage"):
        reply["usage"] = usage["prompt_tokens"], usage["completion_tokens"]
        assert usage["prompt_tokens_details"]["cached_tokens"] < usage["prompt_tokens"]
    for choice in chunk.get("choices", []):
        own = reply.setdefault(choice["index"], {"text": "", "call": "", "logprobs": []})
        delta, logprobs = choice.get("delta", {}), choice.get("logprobs") or {}
        own["text"] += choice.get("text") or delta.get("content") or ""
        for call in delta.get("tool_calls") or []:
            own["call"] += call["function"].get("name", "") + call["function"].get("arguments", "")
        own["logprobs"] += zip(*logprobs.values(), strict=True)
        own["finish_reason"] = choice["finish_reason"]
