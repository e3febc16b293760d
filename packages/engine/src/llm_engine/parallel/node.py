"""Where a process stands among those that were started for one worker."""

import ipaddress
import secrets
from dataclasses import dataclass, field

from llm_proto.errors import SetupError
from llm_proto.settings import TelemetrySettings
from llm_proto.transport.addresses import Address


@dataclass(frozen=True)
class Node:
    """Each such process is a rank, and starts its share of the others. By default it is alone.

    Under torchrun a node may have several of these.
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
    def leader_host(self) -> str:
        """What rank 0 listens on."""
        if self.is_on_loopback:
            return "127.0.0.1" if self.siblings == self.count else self.master.host
        return "::" if ":" in self.master.host else "0.0.0.0"

    def ranks(self, size: int) -> range:
        """Its own, and then those that it starts."""
        if size % self.count:
            raise SetupError(
                f"{self.count} nodes or torchrun processes cannot share {size} ranks evenly. "
                "--tensor-parallel-size times --pipeline-parallel-size must be a multiple of them."
            )
        return range(self.index * size // self.count, (self.index + 1) * size // self.count)

    def seat(self, rank: int, size: int) -> tuple[int, int]:
        """A rank's number on this machine, and how many are there."""
        own = self.ranks(size)
        return self.sibling * len(own) + own.index(rank), self.siblings * len(own)
