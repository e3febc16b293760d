"""The settings of `engine-worker` itself."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from llm_proto.cli import supervision
from llm_proto.settings import Port, Positive, Ranks, Role, Seconds, Settings


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(Settings):
    """Where a worker listens, whom it serves, and its place among nodes and replicas."""

    listen: Annotated[str, "The HOST:PORT that gateways connect to."] = "127.0.0.1:50100"
    worker_token: Annotated[
        str | None, "A secret that its gateways have too. Default: THROUGHLINE_WORKER_TOKEN."
    ] = None
    allow_unauthenticated: Annotated[
        bool, "With no token, serve any user, and beyond loopback too."
    ] = False
    ssl_certfile: Annotated[str | None, "A PEM certificate chain; it turns TLS on."] = None
    ssl_keyfile: Annotated[str | None, "Its private key, if that is not in the same file."] = None
    ssl_ca_certs: Annotated[str | None, "Gateways need a certificate from these authorities."] = (
        None
    )
    data_parallel_size: Annotated[Positive, "The replicas that share this machine's cores."] = 1
    data_parallel_rank: Annotated[
        Annotated[int, Meta(ge=0, le=2**30)], "Which GPU, or which share of the cores, is its own."
    ] = 0
    nnodes: Annotated[Ranks, "The nodes that share the ranks. Each runs one engine-worker."] = 1
    node_rank: Annotated[
        Annotated[int, Meta(ge=0, le=1023)], "Which of them this is. Gateways connect to node 0."
    ] = 0
    master_addr: Annotated[str, "The host of node 0, as the others reach it."] = "127.0.0.1"
    master_port: Annotated[Port, "Where node 0 waits for the others."] = 29500
    join_timeout: Annotated[Seconds, "How long ranks wait for each other to be started."] = 300.0
    kvstore: Annotated[str | None, "The HOST:PORT of a KV store to share prefixes through."] = None
    role: Annotated[Role, "What gateways should use it for; it can do either."] = "both"
    supervised: Annotated[bool, supervision.HELP] = False
