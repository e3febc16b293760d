"""Each part of hypercorn that `http/hypercorn_internals.py` relies on is where it expects it.

An override or a patch of a name that has moved would do nothing, and raise nothing.
"""

import ast
import inspect
from pathlib import Path

import pytest
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import AsyncioSingleTask, EventWrapper, WorkerContext
from hypercorn.protocol import ProtocolWrapper
from hypercorn.protocol.h11 import H11Protocol

from llm_gateway.http import hypercorn_internals


@pytest.mark.parametrize(
    ("function", "parameters", "is_async"),
    [
        (ASGIWrapper.__init__, "self app", False),
        (TCPServer.__init__, "self app loop config context state reader writer", False),
        (TCPServer.run, "self", True),
        (TCPServer._read_data, "self", True),
        (H11Protocol._check_protocol, "self event", True),
        (WorkerContext.__init__, "self max_requests", False),
        (EventWrapper.set, "self", True),
        (AsyncioSingleTask.stop, "self", True),
    ],
)
def test_a_function_has_its_signature(function, parameters, is_async):
    assert list(inspect.signature(function).parameters) == parameters.split()
    assert inspect.iscoroutinefunction(function) == is_async


@pytest.mark.parametrize(
    ("function", "code"),
    [
        (TCPServer.__init__, "self.app = app"),
        (TCPServer.__init__, "self.idle_task = AsyncioSingleTask()"),
        (TCPServer.run, "self.protocol = ProtocolWrapper("),
        (TCPServer.run, "await self._read_data()"),
        (TCPServer._idle_timeout, "self.context.terminated.wait()"),
        (ProtocolWrapper.__init__, "self.protocol = H11Protocol("),
        (H11Protocol._handle_events, "await self._check_protocol(event)"),
    ],
)
def test_hypercorn_still_uses_an_attribute(function, code):
    assert code in inspect.getsource(function)


def test_no_other_module_imports_from_inside_hypercorn():
    def reaches_inside(path):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        modules = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
        modules += [node.name for node in nodes if isinstance(node, ast.alias)]
        return any(module.startswith("hypercorn.") for module in modules)

    own = Path(hypercorn_internals.__file__)
    assert list(filter(reaches_inside, own.parents[1].rglob("*.py"))) == [own]
