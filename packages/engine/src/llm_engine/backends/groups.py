"""The ops that several ranks do together, and their plain form on torch.distributed."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Store
from torch.nn import functional

from llm_engine.backends.torch_internals import gloo_group


class Group:
    """A group of ranks, as one of them sees it. This base class is for a rank by itself.

    Its methods are ops like a backend's: they are queued in order, and can be captured. Each member
    calls the same ones in the same order, with as many rows.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def sum(self, x: Tensor) -> Tensor:
        """Adds up every rank's `x`, which it may overwrite. All get the same bits in any batch."""
        assert self.size == 1
        return x

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Returns every rank's `x`, side by side. `widths` has the columns of each."""
        assert self.size == 1
        return x

    def send(self, x: Tensor) -> None:
        """Sends `x`, which is float32, to the next rank."""
        raise NotImplementedError

    def receive(self, into: Tensor) -> None:
        """Receives what the rank before has sent."""
        raise NotImplementedError

    def abort(self) -> None:
        """Stops waiting for the others, once one has failed. Results are then void.

        Any thread may call it.
        """

    @property
    def progress(self) -> int:
        """The ops that this rank has reached, where the host can know that."""
        return 0


ALONE = Group()


@dataclass(frozen=True)
class Peers:
    """What a backend needs to form a group."""

    store: Store  # the group's own
    rank: int
    size: int
    host: str  # this rank's address, as the others can reach it
    shares_memory: bool  # if it can: they are on one node, and sum or gather
    width: int  # the most columns that an op will have
    transport: str  # --distributed-backend
    on_error: Callable[[Exception], object]  # for an op that fails where no caller is waiting


class TorchGroup(Group):
    """A group over gloo, through host memory. Its ops are done when they return."""

    def __init__(self, peers: Peers) -> None:
        super().__init__(peers.rank, peers.size)
        self._gloo = _gloo(peers)
        self._sending: Any = None
        self._ops = 0

    @property
    def progress(self) -> int:
        return self._ops

    def exchange(self, own: Tensor, parts: list[Tensor]) -> None:
        """Fill `parts` with every rank's `own`. All are alike, contiguous and on the host."""
        self._ops += 1
        self._gloo.allgather([parts], [own]).wait()

    def sum(self, x: Tensor) -> Tensor:
        # Not gloo's own reduction, whose order depends on where in the tensor an element is.
        total, *rest = self._all(x.float())
        for part in rest:
            total += part
        return total.to(x.device, x.dtype)

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        parts = self._all(functional.pad(x.float(), (0, max(widths) - x.shape[1])))
        whole = torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)
        return whole.to(x.device, x.dtype)

    def send(self, x: Tensor) -> None:
        """Waits only for the send before, so that this stage can go on to its next batch."""
        if self._sending is not None:
            self._sending.wait()
        self._sending = self._gloo.send([_host_like(x).copy_(x)], self.rank + 1, 0)

    def receive(self, into: Tensor) -> None:
        self._gloo.recv([arrived := _host_like(into)], self.rank - 1, 0).wait()
        into.copy_(arrived)

    def _all(self, x: Tensor) -> list[Tensor]:
        self.exchange(x.cpu().contiguous(), parts := [_host_like(x) for _ in range(self.size)])
        return parts


def _host_like(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype)


def _gloo(peers: Peers) -> Any:
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    address = {"interface": interface} if interface else {"hostname": peers.host}
    return gloo_group(peers.store, peers.rank, peers.size, **address)
