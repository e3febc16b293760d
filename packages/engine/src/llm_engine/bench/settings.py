"""The benchmarks' own settings. Where vLLM has the same, the names and defaults are its own."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from llm_proto.settings import Positive, Settings

Count = Annotated[int, Meta(ge=0, le=2**30)]
Units = Annotated[int, Meta(ge=1, le=4096)]
Amount = Annotated[float, Meta(ge=1e-6, le=1e9)]
Delay = Annotated[float, Meta(ge=0, le=1e9)]


@dataclass(frozen=True, kw_only=True)
class EngineBenchSettings(Settings):
    """The flags of every benchmark that runs random prompts."""

    input_len: Annotated[Positive, "Tokens in each prompt."] = 32
    temperature: Annotated[float, Meta(ge=0, le=2), "0 is greedy."] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1), "1 is off."] = 1.0
    seed: Annotated[Count, "For the prompts."] = 0
    output_json: Annotated[str | None, "A file to write the results to."] = None


@dataclass(frozen=True, kw_only=True)
class RandomRequestSettings(EngineBenchSettings):
    """The flags of the benchmarks that run whole requests."""

    output_len: Annotated[Positive, "Tokens to generate for each prompt."] = 128


@dataclass(frozen=True, kw_only=True)
class LatencySettings(RandomRequestSettings):
    """The flags of `engine-bench latency`."""

    batch_size: Annotated[Positive, "Requests in the batch."] = 8
    num_iters: Annotated[Positive, "Batches to time."] = 30
    num_iters_warmup: Annotated[Count, "Batches to run first."] = 10


@dataclass(frozen=True, kw_only=True)
class ThroughputSettings(RandomRequestSettings):
    """The flags of `engine-bench throughput`."""

    input_len: Annotated[Positive, "Tokens in each prompt."] = 1024
    num_prompts: Annotated[Positive, "Requests, all sent at once."] = 1000


@dataclass(frozen=True, kw_only=True)
class StepSettings(EngineBenchSettings):
    """The flags of `engine-bench steps`."""

    batch_sizes: Annotated[tuple[Positive, ...], "To time."] = (1, 2, 4, 8, 16, 32, 64, 128, 256)
    num_iters: Annotated[Positive, "Steps to time at each size."] = 10
    num_iters_warmup: Annotated[Count, "Steps to run first."] = 2
    plot: Annotated[str | None, "An image file for step time against batch size."] = None


@dataclass(frozen=True, kw_only=True)
class QualitySettings(Settings):
    """The flags of `engine-bench quality`."""

    text: Annotated[str | None, "A file of plain text. It is required."] = None
    baseline: Annotated[str | None, "The unquantized model. Default: the same files."] = None
    window: Annotated[
        Annotated[int, Meta(ge=8, le=2**16)], "Tokens in each piece, whose second half is scored."
    ] = 512
    num_windows: Annotated[Positive, "The most pieces to take, from the start."] = 64
    output_json: Annotated[str | None, "A file to write the results to."] = None


@dataclass(frozen=True, kw_only=True)
class PlanSettings(Settings):
    """The flags of `engine-bench plan`."""

    input_len: Annotated[Positive | None, "Tokens in each prompt. Default: 1024."] = None
    output_len: Annotated[Positive | None, "Tokens in each reply. Default: 256."] = None
    slo_ttft_ms: Annotated[Amount | None, "The bound on time to first token. Default: 2000."] = None
    slo_tpot_ms: Annotated[Amount | None, "The bound on time per later token. Default: 50."] = None
    streams: Annotated[
        Positive | None, "Requests under way, over all replicas. Default: the most within bounds."
    ] = None
    data_parallel_size: Annotated[
        Units | None, ("-dp",), "The replicas. Default: as many as there is room for."
    ] = None
    output_json: Annotated[str | None, "A file to write the plan to."] = None

    gpu: Annotated[str | None, "Plan for this kind, such as H100. Default: this machine."] = None
    num_gpus: Annotated[Units | None, "Over all nodes. Default: those here, or one --gpu."] = None
    gpus_per_node: Annotated[Units | None, "Default: up to 8."] = None
    cores: Annotated[Units | None, "Plan for so many CPU cores. --threads is a rank's."] = None
    cores_per_node: Annotated[Units | None, "Default: all of them."] = None
    num_models: Annotated[Units, "Plan for one of so many, which share the GPUs equally."] = 1
    measure: Annotated[
        bool, "Time this machine. Without that, the plan is the one that --parallel auto takes."
    ] = True
    memory: Annotated[str | None, "Of a GPU, or of a node of cores, as in 80GiB."] = None
    bandwidth_gbs: Annotated[Amount | None, "The GB/s that a GPU or a core really reads."] = None
    tflops: Annotated[Amount | None, "The TFLOP/s that a GPU or a core really reaches."] = None
    link_gbs: Annotated[Amount | None, "GB/s from a rank to others in its node."] = None
    link_latency_us: Annotated[Delay | None, "Microseconds for a message within a node."] = None
    network_gbs: Annotated[Amount | None, "GB/s from a rank to other nodes."] = None
    network_latency_us: Annotated[Delay | None, "Microseconds for a message between nodes."] = None
