"""Real gateway and worker processes, and ways to look into them."""

import asyncio
import functools
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil
import pytest
from grpclib.client import Channel
from grpclib.const import Cardinality
from prometheus_client.parser import text_string_to_metric_families

from llm_proto import wire
from llm_proto.transport import channel
from llm_proto.transport.addresses import Address
from llm_proto.wire import messages
from tests.fork_server import is_fork_server

PATIENCE = 180  # seconds; it only keeps a failure from becoming a hang
ADMIN, ADMIN_HEADERS = "--admin-key=root", {"authorization": "Bearer root"}


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def children_of(process, recursive=False):
    """The processes that the product has started from it."""
    found = []
    for child in process.children(recursive):
        with suppress(psutil.NoSuchProcess):
            found += [] if is_fork_server(child) else [child]
    return found


class Server:
    """A command in a process group of its own, as a terminal would start it."""

    def __init__(self, module, *args, env=None, within=()):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = psutil.Popen(
            [*within, sys.executable, "-m", module, *map(str, args)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            env=os.environ | (env or {}),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.poll() is not None or self.process.kill()
        self.process.wait()
        print(self.log)  # pytest shows it for a failure
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def logged(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        return wait_for(found)

    def events(self, name, start=0):
        """The lines of the log, so far, for this kind of event; from the character `start`."""
        lines = re.findall(r'^{".*}\n', self.log[start:], re.MULTILINE)
        return [event for event in map(json.loads, lines) if event["event"] == name]

    def event(self, name):
        self.logged(f'"event": "{name}".*\n')
        return self.events(name)[0]


class Worker(Server):
    def __init__(self, model, *flags, listen="127.0.0.1:0", **how):
        super().__init__("llm_engine.worker", model, "--listen", listen, *flags, **how)

    @property
    def address(self):
        return self.event("worker ready")["address"]

    def stats_when(self, condition):
        """The first heartbeat that meets the condition."""

        async def watch():
            async with asyncio.timeout(PATIENCE), connect(self.address) as stream:
                await stream.recv_message()  # the Welcome; only heartbeats follow
                while True:
                    if condition(beat := (await stream.recv_message()).heartbeat):
                        return beat

        return asyncio.run(watch())

    def stats_when_idle(self):
        beat = self.stats_when(lambda beat: beat.running == beat.waiting == 0)
        assert beat.free_blocks == beat.total_blocks
        return beat


class Store(Server):
    def __init__(self, *flags, listen="127.0.0.1:0", **how):
        addresses = "--listen", listen, "--metrics-listen=127.0.0.1:0"
        super().__init__("llm_kvstore", *addresses, *flags, **how)

    @property
    def address(self):
        return self.event("store ready")["address"]

    def count(self, event, tier=""):
        with urllib.request.urlopen(f"http://{self.event('store ready')['metrics']}") as reply:
            pattern = f'blocks_total{{event="{event}",tier="{tier}"}} (.*)'
            return sum(map(float, re.findall(pattern, reply.read().decode())))


def program(*names):
    """The first of these that is installed. Outside CI, a test that lacks them all is skipped."""
    if not (paths := list(filter(None, map(shutil.which, names)))):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not on PATH")
    return paths[0]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Gateway(Server):
    def __init__(self, model, *flags, others=(), **how):
        ports = "--port=0", "--grpc-port=0"
        super().__init__("llm_gateway", "serve", model, *others, *ports, *flags, **how)
        self.model = str(model)

    @functools.cached_property
    def address(self):
        return Address.parse(self.event("listening")["url"].partition("://")[2])

    @property
    def grpc_address(self):
        return self.event("listening")["grpc"]

    def ready(self):
        self.event("ready")
        return self

    def client(self):
        import openai  # here, since the GPU check runs without it

        return openai.OpenAI(base_url=f"http://{self.address}/v1", api_key="-", max_retries=0)

    def metrics(self):
        """Sums by name, and by name and any one label's value."""
        found, connection = Counter(), self.send("/metrics")
        for family in text_string_to_metric_families(connection.getresponse().read().decode()):
            for name, labels, value, *_ in family.samples:
                for key in (name, *((name, label) for label in labels.values())):
                    found[key] += value
        connection.close()
        return found

    def admin(self, action="", address=None):
        """The list of workers, after the action. It needs the flag `ADMIN`."""
        body = {"address": str(address)} if action else None
        status, reply = self.call(f"/admin/workers/{action}".rstrip("/"), body, ADMIN_HEADERS)
        assert status == 200, reply
        return reply["workers"]

    def workers_when_idle(self, count):
        """Waits for so many workers that are ready, with every block free."""

        def found():
            workers = [w for w in self.admin() if w["state"] == "ready" and w["total_blocks"]]
            idle = all(w["free_blocks"] == w["total_blocks"] and not w["waiting"] for w in workers)
            return len(workers) == count and idle and workers

        return wait_for(found)

    def send(self, path, body=None, headers=None):
        """Starts a request, and returns its connection."""
        connection = http.client.HTTPConnection(*self.address, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def call(self, path, body=None, headers=None):
        """The status and the JSON of a reply."""
        connection = self.send(path, body, headers)
        reply = connection.getresponse()
        content = reply.read()
        connection.close()
        return reply.status, json.loads(content or "null")


@asynccontextmanager
async def connect(address, version=wire.PROTOCOL_VERSION):
    """A stream to a worker, as a gateway opens it."""
    types = messages.GatewayMessage, messages.WorkerMessage
    async with (
        Channel(*Address.parse(address)) as connection,
        connection.request(channel.CONNECT_ROUTE, Cardinality.STREAM_STREAM, *types) as stream,
    ):
        hello = messages.Hello(protocol_version=version)
        await stream.send_message(messages.GatewayMessage(hello=hello))
        yield stream
        await stream.cancel()
