"""A real process of another user. It relays connections, so it is both a client and a server."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from llm_proto.transport.addresses import Address

STRANGER = 54321

# It imports first, since another user may be unable to read this Python's files.
_RELAY = """
import encodings.idna, os, socket, sys, threading

def copy(source, sink):
    try:
        while data := source.recv(65536):
            sink.sendall(data)
    except OSError:
        pass
    try:
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        pass

os.setuid(int(sys.argv[1]))
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
while True:
    near = listener.accept()[0]
    try:
        far = socket.create_connection((sys.argv[2], int(sys.argv[3])))
    except OSError:
        near.close()
        continue
    for pair in ((near, far), (far, near)):
        threading.Thread(target=copy, args=pair).start()
"""


def require_root():
    if os.geteuid() != 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("only root can be another user")


@contextmanager
def stranger_before(target):
    """Gives the address at which it listens. What comes there goes on to `target`."""
    require_root()
    command = [sys.executable, "-S", "-c", _RELAY, STRANGER, *Address.parse(str(target))]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        try:
            yield Address("127.0.0.1", int(process.stdout.readline()))
        finally:
            process.kill()
