"""The process that compiles grammars. Its argument is SOCKET, a file descriptor.

It reads the vocabulary from standard input. For each socket that is passed to it, it forks a child,
which reads a grammar's source and quota there and writes back the result. So only the first
grammar waits for the imports. It exits when the engine's end of SOCKET closes.
"""

import os
import re
import resource
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from typing import Any

import msgspec
import psutil

from llm_engine.decoding.grammar.with_xgrammar.light_import import import_xgrammar
from llm_engine.decoding.grammar.with_xgrammar.protocol import (
    Compiled,
    CompileQuota,
    CompileReply,
    CompileRequest,
    Refused,
    tokenizer_info,
)
from llm_proto.cli import supervision

_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+: ")  # a time, and a place in xgrammar's source


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    if "torch" not in sys.modules:
        import_xgrammar()
    info = tokenizer_info(supervision.read_from_parent(list[bytes]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sockets := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=sockets[0]) as connection:
            if os.fork() == 0:
                try:
                    _answer(connection, info)
                finally:
                    os._exit(0)
    os.killpg(0, signal.SIGKILL)  # its children too


def _answer(connection: socket.socket, info: Any) -> None:
    request = msgspec.msgpack.decode(connection.makefile("rb").read(), type=CompileRequest)
    _limit_this_process(request.quota)
    if (reply := _compile(request.source, info)) is not None:
        connection.sendall(msgspec.msgpack.encode(reply))


def _limit_this_process(quota: CompileQuota) -> None:
    os.nice(5)
    signal.alarm(4 * quota.seconds)
    memory = psutil.Process().memory_info().vms + quota.memory_bytes
    for kind, limit in (("CPU", quota.seconds), ("CORE", 0), ("AS", memory)):
        with suppress(ValueError):  # it is already lower
            resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (limit, limit))


def _compile(source: str, info: Any) -> CompileReply | None:
    import xgrammar

    compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
    with tempfile.TemporaryFile() as warnings:
        os.dup2(warnings.fileno(), 2)  # where xgrammar says that it has dropped a constraint
        try:
            compiled = compiler.compile_structural_tag(source)
            warnings.seek(0)
            if not (problem := warnings.read().decode(errors="replace")):
                return Compiled(compiled.serialize_json())
        except Exception as error:
            problem = str(error) or repr(error)
    if "bad_alloc" in problem or "MemoryError" in problem:
        return None  # as if it had been killed for passing its quota
    return Refused(_LOG_PREFIX.sub("", problem).strip()[:300].encode(errors="replace").decode())


if __name__ == "__main__":
    main()
