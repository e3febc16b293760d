"""Network namespaces, in which a server can be cut off. They need root."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress


@contextmanager
def namespace(number: int) -> Iterator[tuple[list[str], str, Callable[[bool], None]]]:
    """Makes a namespace. Yields a command prefix, its address and a switch for its cable."""

    def ip(*words: str) -> None:
        subprocess.run(["ip", *words], check=True)

    def plug(is_in: bool) -> None:
        # Its end goes down, so that ours keeps its route, and packets vanish with no error.
        ip("-n", name, "link", "set", "cable", "up" if is_in else "down")

    name, net = f"chaos{os.getpid()}-{number}", f"198.18.{number}"  # reserved for benchmarks
    with ExitStack() as stack:
        ip("netns", "add", name)
        stack.callback(ip, "netns", "delete", name)
        ip("link", "add", name, "type", "veth", "peer", "name", "cable", "netns", name)
        ip("address", "add", f"{net}.1/24", "dev", name)
        ip("-n", name, "address", "add", f"{net}.2/24", "dev", "cable")
        ip("link", "set", name, "up")
        plug(True)
        try:
            yield ["ip", "netns", "exec", name], f"{net}.2", plug
        finally:
            with suppress(subprocess.CalledProcessError):
                ip("link", "delete", name)
