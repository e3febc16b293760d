"""The manifests are valid, and their commands and probes make a fleet on this machine."""

import asyncio
import os
import re
import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from grpclib.client import Channel
from grpclib.health.v1.health_grpc import HealthStub
from grpclib.health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from llm_proto.addresses import Address
from tests.servers import PATIENCE, Gateway, free_port, program, wait_for

FOLDER = Path(__file__).parents[2] / "deploy/kubernetes"
FILES = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"]
OBJECTS = [each for name in FILES for each in yaml.safe_load_all((FOLDER / name).read_text())]


def of_kind(*kinds):
    return {each["metadata"]["name"]: each for each in OBJECTS if each["kind"] in kinds}


PODS = {
    name: each["spec"]["template"] for name, each in of_kind("Deployment", "StatefulSet").items()
}
CONTAINERS = {name: pod["spec"]["containers"][0] for name, pod in PODS.items()}


@pytest.mark.parametrize("version", ["1.32", "1.37"])
def test_they_match_the_schemas(version):
    assert {path.name for path in FOLDER.iterdir()} == {*FILES, "kustomization.yaml"}
    for each in OBJECTS:
        if each["kind"] != "ScaledObject":  # its schema is KEDA's
            kubernetes_validate.validate(each, version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(of_kind("Service")["gateway"] | {"spek": {}}, version, True)


def test_services_and_scalers_name_what_there_is():
    for name, service in of_kind("Service").items():
        assert service["spec"]["selector"] == PODS[name]["metadata"]["labels"]
        ports = [port["containerPort"] for port in CONTAINERS[name]["ports"]]
        assert [port["port"] for port in service["spec"]["ports"]] == ports
    assert {s["spec"]["scaleTargetRef"]["name"] for s in of_kind("ScaledObject").values()} < {*PODS}


def passes(probe, ports):
    async def check(port):
        async with Channel("127.0.0.1", port) as channel:
            reply = await HealthStub(channel).Check(HealthCheckRequest(), timeout=PATIENCE)
        return reply.status == HealthCheckResponse.SERVING

    with suppress(OSError):
        if "grpc" in probe:
            return asyncio.run(check(ports[probe["grpc"]["port"]]))
        if http := probe.get("httpGet"):
            with urllib.request.urlopen(f"http://127.0.0.1:{ports[http['port']]}{http['path']}"):
                return True
        with socket.create_connection(("127.0.0.1", ports[probe["tcpSocket"]["port"]])):
            return True
    return False


def test_their_commands_serve_and_their_probes_pass(tiny, tmp_path):
    variables = of_kind("ConfigMap")["throughline"]["data"] | {"MODEL": str(tiny())}
    variables |= {"THROUGHLINE_WORKER_TOKEN": "a", "VALKEY_PASSWORD": "b"}
    variables |= {"SLO_TTFT_MS": "60000", "SLO_TPOT_MS": "5000"}
    ports = {p["containerPort"]: free_port() for c in CONTAINERS.values() for p in c["ports"]}
    programs = {"valkey-server": program("valkey-server", "redis-server")}

    def here(word):
        word = re.sub(rf"0\.0\.0\.0|\b({'|'.join(PODS)})(?=:\d)", "127.0.0.1", word)
        word = re.sub(r"\d+", lambda number: str(ports.get(int(number[0]), number[0])), word)
        return re.sub(
            r"\$\((\w+)\)", lambda name: variables[name[1]], word.replace("/data", "data")
        )

    with ExitStack() as stack:
        processes = []
        for container in CONTAINERS.values():
            first, *rest = container["command"]
            env = variables | {v["name"]: here(v["value"]) for v in container.get("env", [])}
            command = [programs.get(first, Path(sys.executable).with_name(first)), *map(here, rest)]
            processes.append(subprocess.Popen(command, cwd=tmp_path, env=os.environ | env))
            stack.enter_context(processes[-1])
            stack.callback(processes[-1].kill)
        for container in CONTAINERS.values():
            own = ports | {
                port["name"]: ports[port["containerPort"]] for port in container["ports"]
            }
            for probe in (value for key, value in container.items() if key.endswith("Probe")):
                wait_for(lambda probe=probe, own=own: passes(probe, own))
        gateway = object.__new__(Gateway)
        gateway.address = Address("127.0.0.1", ports[8000])
        wait_for(lambda: gateway.metrics()["throughline_workers", "ready"] == 2)
        assert gateway.call("/v1/completions", {"prompt": "a" * 600, "ignore_eos": True})[0] == 200
        assert gateway.metrics()["throughline_split_requests_total"] == 1
        for scaler in of_kind("ScaledObject").values():
            query = scaler["spec"]["triggers"][0]["metadata"]["query"]
            key = re.fullmatch(r'sum\((\w+){role="(\w+)"}\)', query).groups()
            wait_for(lambda key=key: gateway.metrics()[key] > 0)
        url = f"http://127.0.0.1:{ports[9200]}/metrics"
        wait_for(lambda: b'event="written",tier="valkey"' in urllib.request.urlopen(url).read())
        for process in processes:
            process.terminate()
        assert [process.wait(PATIENCE) for process in processes] == [0] * len(processes)
