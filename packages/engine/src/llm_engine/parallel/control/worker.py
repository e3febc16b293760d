"""The other ranks' side of the control group: they join rank 0, and listen to it."""

import queue
import socket
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar, cast

from torch.distributed import TCPStore

from llm_engine.backends.shared_memory import SharedMemorySegment
from llm_engine.parallel.control.codec import encode
from llm_engine.parallel.control.group import ControlGroup, ValueT, start_thread
from llm_engine.parallel.control.link import RankLink
from llm_engine.parallel.control.messages import (
    AllGather,
    ExecuteCommand,
    ExecuteModel,
    Message,
    RankHeartbeat,
    RankHello,
    RankWelcome,
    RpcRequest,
    SampleTokens,
)
from llm_engine.parallel.control.rendezvous import open_store
from llm_engine.parallel.control.shm_ring import ShmRingBuffer
from llm_engine.parallel.processes import RankLaunchArgs
from llm_proto.errors import SetupError
from llm_proto.transport import peers, trust
from llm_proto.transport.addresses import Address
from llm_proto.transport.codec import ProtocolError

T = TypeVar("T")

_ATTEMPT_SECONDS, _PAUSE_SECONDS = 10.0, 0.2


class WorkerControl(ControlGroup):
    """The control group on any other rank: sorts rank 0's messages into queues."""

    def __init__(self, launch_args: RankLaunchArgs, on_end: Callable[[str | None], object]) -> None:
        super().__init__(launch_args, on_end)
        # The steps in flight bound the first queue, and rank 0's calling threads the second.
        self.step_queue = queue.SimpleQueue[ExecuteModel | SampleTokens | RpcRequest]()
        self.side_queue = queue.SimpleQueue[RpcRequest]()
        self._startup_messages: deque[AllGather | RankWelcome] = deque()
        self._nodes[0] = 0

    def join(self) -> None:
        node = self.launch_args.node
        self._start_others(self.launch_args)
        link = self._connect(node.master)
        link.send(encode(RankHello(self.rank, node.machine, self.launch_args.terms)))
        self._links[0] = link
        start_thread(self._listen, 0, link)
        self.welcome = welcome = self._receive(RankWelcome)
        self._nodes |= dict(enumerate(welcome.nodes))
        is_near = welcome.nodes[0] == node.machine
        self.host = welcome.host if is_near else link.socket.getsockname()[0]
        where = welcome.host if is_near else link.socket.getpeername()[0]
        segment = SharedMemorySegment.attach(welcome.ring) if is_near and welcome.ring else None
        self._ring = ShmRingBuffer(segment) if segment else None
        self.is_private = all(self.exchange(segment is not None)[1:])
        self.store = open_store(where, self.exchange(0)[0])

    def exchange(self, value: ValueT) -> list[ValueT]:
        self.send(AllGather([value]))
        return cast(list[ValueT], self._receive(AllGather).values)

    def send(self, message: Message) -> None:
        self._links[0].send(encode(message))

    def _receive(self, kind: type[T]) -> T:
        self.wait_for(lambda: self._startup_messages)
        if not isinstance(message := self._startup_messages.popleft(), kind):
            raise ProtocolError(f"rank 0 has sent a {type(message).__name__} out of turn")
        return message

    def _take(self, rank: int, message: Message) -> None:
        match message:
            case (
                ExecuteModel()
                | SampleTokens()
                | RpcRequest(call=ExecuteCommand(is_between_steps=True))
            ):
                self.step_queue.put(message)
            case RpcRequest():
                self.side_queue.put(message)
            case AllGather() | RankWelcome():
                self._startup_messages.append(message)
                self.notify()
            case RankHeartbeat():
                pass  # its link has noted that rank 0 lives
            case _:
                raise ProtocolError(f"rank 0 has sent a {type(message).__name__}")

    def _connect(self, master: Address) -> RankLink:
        """Connect to rank 0, with retries: it may start later, and have no DNS name until then."""
        node = self.launch_args.node
        deadline = time.monotonic() + node.join_timeout
        if node.port_key:
            store = TCPStore(*master, timeout=timedelta(seconds=node.join_timeout))
            master = Address(master.host, int(store.get(node.port_key)))
        if node.is_on_loopback:
            master = Address(node.driver_host, master.port)
        while True:
            try:
                link = RankLink(socket.create_connection(master, _ATTEMPT_SECONDS))
                if node.own_user_only:
                    trust.check_server(*peers.ends_of(link.socket))
                if not link.prove_token(node.token, is_driver=False):
                    raise SetupError(
                        f"Rank 0 at {master} has another token. Give every node the same "
                        f"{trust.TOKEN_VARIABLE}."
                    )
            except trust.Untrusted as error:
                link.close()
                raise SetupError(f"Cannot join rank 0 at {master}: {error}.") from None
            except (OSError, UnicodeError) as error:
                if time.monotonic() > deadline:
                    raise SetupError(
                        f"Rank 0 did not answer at {master} within {node.join_timeout:g} s "
                        f"({error}). See --master-addr and --join-timeout."
                    ) from None
                time.sleep(_PAUSE_SECONDS)
            else:
                link.socket.settimeout(None)
                return link
