"""HOST:PORT addresses, and listening on them."""

import os
import socket
from typing import NamedTuple, Self

from llm_proto.errors import SetupError


class Address(NamedTuple):
    """A host and a TCP port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        host, _, port = text.rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535:
            raise SetupError(f"{text!r} is not an address. Write HOST:PORT, as in 127.0.0.1:50100.")
        return cls(host.strip("[]"), int(port))

    @classmethod
    def of(cls, listener: socket.socket) -> Self:
        return cls(*listener.getsockname()[:2])

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def listen(self, shared: bool = False) -> socket.socket:
        """Take the port. Call it before loading a model, so that a busy port is reported early."""
        try:
            family = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0][0]
            listener = socket.create_server(self, family=family, backlog=2048, reuse_port=shared)
        except (socket.gaierror, UnicodeError):
            raise SetupError(f"Cannot listen on {self}: the host is not known.") from None
        except OSError as error:
            cause = os.strerror(error.errno or 0).lower()
            raise SetupError(f"Cannot listen on {self}: {cause}. Choose another.") from None
        # Accepted sockets inherit it. Without it, a token can wait 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
