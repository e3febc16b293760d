"""Finds a worker's place among the nodes, from its flags or torchrun's variables."""

import os
from dataclasses import replace

from llm_engine.parallel.node import Node
from llm_engine.worker.settings import WorkerSettings
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings, TelemetrySettings
from llm_proto.transport import trust
from llm_proto.transport.addresses import Address


def find_node(worker: WorkerSettings, engine: EngineSettings, telemetry: TelemetrySettings) -> Node:
    node = Node(join_timeout=worker.join_timeout, telemetry=telemetry, is_worker=True)
    if worker.node_rank >= worker.nnodes:
        raise SetupError(f"--node-rank {worker.node_rank} must be below --nnodes {worker.nnodes}.")
    if engine.parallel == "auto" and worker.data_parallel_size > 1:
        raise SetupError(
            "--parallel auto plans for all of this machine, so it cannot be one of several "
            "replicas. Give the sizes that `engine-bench plan` prints, or leave it to a gateway."
        )
    if worker.nnodes > 1:
        master = Address(worker.master_addr.strip("[]"), worker.master_port)
        index = worker.node_rank
        node = replace(node, count=worker.nnodes, index=index, machine=index, master=master)
    elif "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1:
        node = _under_torchrun(node)
    else:
        return node
    if engine.parallel == "auto":
        raise SetupError(
            "--parallel auto sees only this node. For several, give the sizes that "
            "`engine-bench plan` prints."
        )
    token = trust.find_token(worker.worker_token)
    own_user_only = not (token or worker.allow_unauthenticated)
    if own_user_only and not node.is_on_loopback:
        raise SetupError(
            f"Anyone who reaches {node.master} could join as a rank. Give every node a secret in "
            f"{trust.TOKEN_VARIABLE}, or use --allow-unauthenticated."
        )
    if own_user_only:
        trust.require_known_users()
    return replace(node, token=token or "", own_user_only=own_user_only)


def _under_torchrun(node: Node) -> Node:
    get = os.environ.__getitem__
    has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return replace(
        node,
        count=int(get("WORLD_SIZE")),
        index=int(get("RANK")),
        machine=int(get("GROUP_RANK")),
        siblings=int(get("LOCAL_WORLD_SIZE")),
        sibling=int(get("LOCAL_RANK")),
        master=Address(get("MASTER_ADDR"), int(get("MASTER_PORT"))),
        port_key=f"throughline/{get('TORCHELASTIC_RESTART_COUNT')}" if has_store else None,
    )
