"""Rank 0's side of the control group: it lets the others in, and tells them what to do."""

import itertools
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

from torch.distributed import TCPStore

from llm_engine.backends.shared_memory import SharedMemorySegment
from llm_engine.parallel.control.codec import MessageDecoder, encode
from llm_engine.parallel.control.group import ControlGroup, ValueT, disagreement, start_thread
from llm_engine.parallel.control.link import RankLink
from llm_engine.parallel.control.messages import (
    AllGather,
    Message,
    RankHeartbeat,
    RankHello,
    RankWelcome,
    RpcCall,
    RpcReply,
    RpcRequest,
    RpcResult,
    Shutdown,
    StartupValue,
    StepFinished,
)
from llm_engine.parallel.control.rendezvous import create_store
from llm_engine.parallel.control.shm_ring import RING_BYTES, ShmRingBuffer
from llm_engine.parallel.processes import RankLaunchArgs
from llm_engine.scheduling.output import ModelRunnerOutput
from llm_proto.transport import peers
from llm_proto.transport.addresses import Address
from llm_proto.transport.codec import ProtocolError

_GREETING_SECONDS = 10.0


class DriverControl(ControlGroup):
    """The control group on rank 0: admits the other ranks, broadcasts to them and calls them."""

    def __init__(self, launch_args: RankLaunchArgs, on_end: Callable[[str | None], object]) -> None:
        super().__init__(launch_args, on_end)
        self.others = range(1, self.parallel_config.size)
        self.results: deque[ModelRunnerOutput] = deque()  # from the last stage of a pipeline
        self._gathered: defaultdict[int, deque[StartupValue]] = defaultdict(deque)
        self._rpc_results: defaultdict[int, dict[int, RpcResult]] = defaultdict(dict)
        self._progress: dict[int, tuple[int, ...]] = {}
        self._ring_readers: list[int] = []
        self._rpc_numbers = itertools.count()
        self._admitting = threading.Lock()

    def join(self) -> None:
        node, master = self.launch_args.node, self.launch_args.node.master
        with Address(node.driver_host, 0 if node.port_key else master.port).listen() as listener:
            port = Address.of(listener).port
            if node.port_key:
                TCPStore(*master).set(node.port_key, str(port))
            own = replace(node, master=Address(master.host, port), port_key=None)
            self._start_others(replace(self.launch_args, node=own))
            start_thread(self._accept, listener)
            try:
                self._wait_for_all()
            finally:
                with suppress(OSError):
                    listener.shutdown(socket.SHUT_RDWR)
        farthest = max(self.others, key=self._nodes.__getitem__)
        self.host = self._links[farthest].socket.getsockname()[0]
        self._welcome()

    def exchange(self, value: ValueT) -> list[ValueT]:
        self.wait_for(lambda: all(self._gathered[rank] for rank in self.others))
        values = [value, *(self._gathered[rank].popleft() for rank in self.others)]
        self.broadcast(AllGather(values))
        return cast(list[ValueT], values)

    def broadcast(self, message: Message) -> None:
        """Send a message to all other ranks. One thread at a time may call it."""
        data, readers = encode(message), self._ring_readers
        where = self._ring.write(data, readers) if self._ring and readers else None
        note = data if where is None else encode(where)
        for rank in self.others:
            self._links[rank].send(note if rank in readers else data)

    def call(self, calls: Sequence[RpcCall]) -> Callable[[], list[RpcResult]]:
        """Send each of the other ranks its call, and return a function that waits for the results.

        Any thread may call it. A rank first finishes the steps that rank 0 has collected.
        """
        results = self._rpc_results[number := next(self._rpc_numbers)]
        for rank, call in zip(self.others, calls, strict=True):
            self._links[rank].send(encode(RpcRequest(number, self.steps_finished, call)))

        def wait() -> list[RpcResult]:
            self.wait_for(lambda: len(results) == len(self.others))
            self._rpc_results.pop(number, None)
            return [results[rank] for rank in self.others]

        return wait

    def slowest_rank(self) -> str | None:
        """Name the first of the ranks that have come least far, unless all are alike."""
        every = {0: self.progress} | self._progress
        if len(set(every.values())) == 1:
            return None
        # A stage that waits for the one before it has finished no more steps than that.
        least = min(every, key=lambda rank: (every[rank][0], rank)) // self.parallel_config.tensor
        stage = [rank for rank in every if rank // self.parallel_config.tensor == least]
        return self.name(min(sorted(stage), key=every.__getitem__))

    def _take(self, rank: int, message: Message) -> None:
        match message:
            case StepFinished():
                self.results.append(message.result)
            case RankHeartbeat():
                self._progress[rank] = message.progress
                return
            case AllGather():
                self._gathered[rank] += message.values
            case RpcReply():
                self._rpc_results[message.number][rank] = message.result
            case _:
                raise ProtocolError(f"rank {rank} has sent a {type(message).__name__}")
        self.notify()

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                start_thread(self._admit, RankLink(listener.accept()[0]))

    def _admit(self, link: RankLink) -> None:
        hello, node = None, self.launch_args.node
        if node.own_user_only and not peers.is_own_user(link.socket):
            return link.close()
        link.socket.settimeout(_GREETING_SECONDS)
        with suppress(Exception):  # anything may connect, and that must not end the worker
            if link.prove_token(node.token, is_driver=True):
                hello = MessageDecoder().decode(link.receive())
        if not isinstance(hello, RankHello):
            return link.close()
        link.socket.settimeout(None)
        with self._admitting:
            if not (failure := self._refusal(hello)):
                self._nodes[hello.rank], self._links[hello.rank] = hello.node, link
        if failure:
            link.send(encode(Shutdown(failure)))
            link.close()
            return self.end(failure)
        self.notify()
        return self._listen(hello.rank, link)

    def _refusal(self, hello: RankHello) -> str | None:
        name = f"Rank {hello.rank} (on node {hello.node})"
        if failure := disagreement(name, hello.terms, self.launch_args.terms):
            return failure
        if hello.rank in self._links or hello.rank not in self.others:
            return f"Rank {hello.rank} has joined twice. Give each node its own --node-rank."
        return None

    def _wait_for_all(self) -> None:
        def have_joined() -> bool:
            return len(self._links) == len(self.others) or self.failure is not None

        seconds = self.launch_args.node.join_timeout
        with self._changed:
            is_whole = self._changed.wait_for(have_joined, seconds)
        if not is_whole:
            missing = ", ".join(str(rank) for rank in self.others if rank not in self._links)
            self.end(f"Rank {missing} did not join within {seconds:g} s. See --join-timeout.")
        self.check()

    def _welcome(self) -> None:
        segment, handle = SharedMemorySegment.create(RING_BYTES) or (None, None)
        self._ring = ShmRingBuffer(segment) if segment else None
        nodes = [self._nodes[rank] for rank in range(self.parallel_config.size)]
        self.welcome = RankWelcome(nodes, self.host, handle)
        self.broadcast(self.welcome)
        self._ring_readers = [rank for rank, reads in enumerate(self.exchange(False)) if reads]
        self.is_private = len(self._ring_readers) == len(self.others)
        self.store, store_location = create_store(self.host, self.is_private)
        self.exchange(store_location)
