"""Measures how soon an agent's request reaches the worker, in each dialect.

A conversation has tools of about 1 KB and messages of about 500 characters, half of them calls and
their results. Each turn after the first adds a call and its result. The worker has no model.
"""

import asyncio
import inspect
import json
import random
import statistics
import time
from collections.abc import Callable

import psutil
from harness.cli import Args, Script
from harness.client import Json, send
from harness.worker import scripted

_WORDS = inspect.getsource(statistics).split()  # code and prose
Step = tuple[str, str, Json, str]  # what the assistant said, its call's id and input, the result


def _text(characters: int) -> str:
    return " ".join(random.choices(_WORDS, k=characters))[:characters]


def _tool(number: int) -> Json:
    properties = {f"field_{i}": {"type": "string", "description": _text(80)} for i in range(5)}
    schema = {"type": "object", "properties": properties, "required": ["field_0"]}
    return {"name": f"tool_{number}", "description": _text(300), "parameters": schema}


def _step(number: int) -> Step:
    return _text(300), f"call_{number}", {"field_0": _text(150)}, _text(500)


def _chat(ask: Json, tools: list[Json], steps: list[Step]) -> Json:
    messages = [ask]
    for said, call_id, given, result in steps:
        call = {"id": call_id, "function": {"name": "tool_0", "arguments": json.dumps(given)}}
        messages.append({"role": "assistant", "content": said, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
    return {"messages": messages, "tools": [{"function": tool} for tool in tools]}


def _responses(ask: Json, tools: list[Json], steps: list[Step]) -> Json:
    items = [ask]
    for said, call_id, given, result in steps:
        call = {"call_id": call_id, "name": "tool_0", "arguments": json.dumps(given)}
        items += {"role": "assistant", "content": said}, {"type": "function_call", **call}
        items.append({"type": "function_call_output", "call_id": call_id, "output": result})
    return {"input": items, "tools": [{"type": "function", **tool} for tool in tools]}


def _messages(ask: Json, tools: list[Json], steps: list[Step]) -> Json:
    turns = [ask]
    for said, call_id, given, result in steps:
        call = {"type": "tool_use", "id": call_id, "name": "tool_0", "input": given}
        turns.append({"role": "assistant", "content": [{"type": "text", "text": said}, call]})
        block = {"type": "tool_result", "tool_use_id": call_id, "content": result}
        turns.append({"role": "user", "content": [block]})
    own = [{**tool, "input_schema": tool["parameters"], "parameters": None} for tool in tools]
    return {"messages": turns, "tools": own}


_DIALECTS: dict[str, Callable[[Json, list[Json], list[Step]], Json]] = {
    "/v1/chat/completions": _chat,
    "/v1/responses": _responses,
    "/v1/messages": _messages,
}


async def measure(args: Args) -> None:
    random.seed(0)
    flags = [f"--chat-template={args.chat_template}"] if args.chat_template else []
    async with scripted(args.model, *flags) as (gateway, worker):
        process = psutil.Process(gateway.process.pid)
        for route, translate in _DIALECTS.items():
            ask, tools = {"role": "user", "content": _text(500)}, [*map(_tool, range(args.tools))]
            steps, times = [*map(_step, range(args.messages // 2 - 1))], list[float]()
            for turn in range(args.turns + 1):
                if turn == 1:
                    before = sum(process.cpu_times()[:2])
                body = translate(ask, tools, steps) | {"stream": True}
                start = time.perf_counter()
                (await asyncio.to_thread(send, gateway.url + route, body)).close()
                times.append((worker.last_arrival - start) * 1000)
                steps.append(_step(len(steps)))
            cpu = (sum(process.cpu_times()[:2]) - before) / args.turns * 1000
            print(
                f"{route}, {worker.last_length:,} tokens: first turn {times[0]:.0f} ms, second "
                f"{times[1]:.0f} ms; after the first, median {statistics.median(times[1:]):.0f} "
                f"ms, and {cpu:.0f} ms of the gateway's CPU time"
            )


if __name__ == "__main__":
    script = Script(__doc__)
    script.add_model()
    script.add_count("--tools", 100)
    script.add_count("--messages", 200)
    script.add_count("--turns", 10, "After the first.")
    script.add_argument("--chat-template", help="A file, in place of the model's own.")
    script.run(lambda args: asyncio.run(measure(args)))
