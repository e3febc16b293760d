"""Where a process stands among those that were started for one worker."""

import ipaddress
import secrets
from dataclasses import dataclass, field

from llm_proto.errors import SetupError
from llm_proto.settings import TelemetrySettings
from llm_proto.transport.addresses import Address


@dataclass(frozen=True)
class Node:
    """A process that a user or torchrun started, among the others of one worker.

    It is a rank, and starts its share of the other ranks. By default it is alone. Under torchrun a
    machine may have several.
    """

    count: int = 1
    index: int = 0
    machine: int = 0  # the number of its node
    siblings: int = 1  # those on the same machine, itself included
    sibling: int = 0
    master: Address = field(default=Address("127.0.0.1", 0))  # where rank 0 listens
    # If set, `master` is torchrun's store, and has rank 0's port under this key.
    port_key: str | None = None
    token: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)
    own_user_only: bool = False  # in place of a token, on loopback
    join_timeout: float = 300.0
    telemetry: TelemetrySettings = field(
        default_factory=lambda: TelemetrySettings(log_level="warning")
    )
    # Whether the process is there only for the engine, so that its ranks may kill it if it hangs.
    is_worker: bool = False

    @property
    def is_on_loopback(self) -> bool:
        try:
            return self.siblings == self.count or ipaddress.ip_address(self.master.host).is_loopback
        except ValueError:
            return self.master.host == "localhost"

    @property
    def driver_host(self) -> str:
        """The host that rank 0 listens on."""
        if self.is_on_loopback:
            return "127.0.0.1" if self.siblings == self.count else self.master.host
        return "::" if ":" in self.master.host else "0.0.0.0"

    def ranks(self, size: int) -> range:
        """This process's rank, and then the ranks that it starts."""
        if size % self.count:
            raise SetupError(
                f"{self.count} nodes or torchrun processes cannot share {size} ranks evenly. "
                "--tensor-parallel-size times --pipeline-parallel-size must be a multiple of them."
            )
        return range(self.index * size // self.count, (self.index + 1) * size // self.count)

    def local_rank(self, rank: int, size: int) -> tuple[int, int]:
        """A rank's number on this machine, and how many are there."""
        own = self.ranks(size)
        return self.sibling * len(own) + own.index(rank), self.siblings * len(own)
