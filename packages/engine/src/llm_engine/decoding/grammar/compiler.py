"""The engine's side of compiling: the helper process, and a cache of its results."""

import socket
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from llm_engine.decoding.grammar.matcher import StrictMatcher, masks_after_lead_bytes
from llm_engine.decoding.grammar.protocol import (
    Compiled,
    CompileQuota,
    CompileReply,
    CompileRequest,
    Refused,
)
from llm_engine.decoding.structured_output import Matcher
from llm_proto.cli import supervision
from llm_proto.errors import InvalidRequest, Unavailable
from llm_proto.request import Request

_MOST_PENDING = 256
_FIELD = "structured_outputs"
_TRIVIAL = '{"type": "structural_tag", "format": {"type": "const_string", "value": "a"}}'


class GrammarCompiler:
    """Compiles and caches grammars for one vocabulary.

    It starts and imports nothing until the first grammar.
    """

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.tokens = list(tokens)  # those that no grammar may choose are empty
        self.quota = CompileQuota()
        self.cache_bytes, self._cached_bytes = 2**28, 0
        self._cache: OrderedDict[str, tuple[Future[Any], int]] = OrderedDict()
        self._pending: dict[str, Future[Any]] = {}
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="grammar")
        self._helper: _HelperProcess | None = None

    def compile(self, source: str) -> Future[Any]:
        """Start to compile. The future raises `InvalidRequest` for a bad or too costly grammar."""
        with self._lock:
            if source in self._cache:
                self._cache.move_to_end(source)
                return self._cache[source][0]
            if source not in self._pending:
                if len(self._pending) >= _MOST_PENDING:
                    raise Unavailable(
                        "Too many grammars wait to be compiled. Try again later.", "queue_full"
                    )
                if self._helper is None or not self._helper.is_alive:
                    try:
                        self._helper = _HelperProcess()
                    except OSError as error:
                        raise Unavailable(f"The grammar compiler cannot start: {error}.") from None
                self._pending[source] = self._threads.submit(self._run, source, self._helper)
            return self._pending[source]

    def warm_up(self) -> None:
        """Start the helper now: a stream that is handed over should not wait for its imports."""
        with suppress(Unavailable):
            self.compile(_TRIVIAL)

    def matcher(self, compiled: Any, request: Request) -> Matcher:
        import xgrammar

        stops = request.stop_token_ids
        inner = xgrammar.GrammarMatcher(compiled, override_stop_tokens=stops)
        return StrictMatcher(inner, self._utf8, self._info.stop_token_ids[0], stops)

    @cached_property
    def _utf8(self) -> dict[int, NDArray[np.int32]]:
        return masks_after_lead_bytes(self.tokens)

    @cached_property
    def _info(self) -> Any:
        from llm_engine.decoding.grammar.helper import tokenizer_info

        return tokenizer_info(self.tokens)

    def _run(self, source: str, helper: "_HelperProcess") -> Any:
        try:
            info, reply = (
                self._info,
                helper.compile(CompileRequest(source, self.quota), self.tokens),
            )
            compiled = _load(reply, info, helper, self.quota)
            with self._lock:
                size = len(source) + compiled.memory_size_bytes
                self._cache[source] = self._pending[source], size
                self._cached_bytes += size
                while self._cached_bytes > self.cache_bytes:
                    self._cached_bytes -= self._cache.popitem(last=False)[1][1]
            return compiled
        finally:
            with self._lock:
                del self._pending[source]


def _load(
    reply: CompileReply | None, info: Any, helper: "_HelperProcess", quota: CompileQuota
) -> Any:
    import xgrammar

    if isinstance(reply, Compiled):
        with suppress(RuntimeError):  # xgrammar cannot read back what it wrote
            return xgrammar.CompiledGrammar.deserialize_json(reply.grammar, info)
    if not helper.is_alive:
        raise Unavailable("The grammar compiler has ended. Try again.")
    cause = f"it crashed the compiler, or needs over {quota}; simplify it"
    if isinstance(reply, Refused):
        cause = reply.cause.rstrip(".")
    raise InvalidRequest(f"{_FIELD}: the grammar cannot be compiled: {cause}.", _FIELD)


class _HelperProcess:
    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.helper", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._lock = threading.Lock()
        weakref.finalize(self, self._control.close)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def compile(self, request: CompileRequest, tokens: list[bytes]) -> CompileReply | None:
        """Wait for the reply. None if the child ended before it had written all of one."""
        try:
            ours, theirs = socket.socketpair()
        except OSError as error:
            raise Unavailable(f"The grammar compiler cannot be reached: {error}.") from None
        with suppress(OSError, msgspec.DecodeError), ours:
            with self._lock, theirs:
                if (pipe := self._process.stdin) and not pipe.closed:
                    with pipe:
                        supervision.write_to_child(pipe, tokens)
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            ours.sendall(msgspec.msgpack.encode(request))
            ours.shutdown(socket.SHUT_WR)
            with ours.makefile("rb") as stream:
                reply: CompileReply = msgspec.msgpack.decode(stream.read(), type=CompileReply)
            return reply
        return None
