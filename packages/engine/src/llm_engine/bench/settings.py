"""The benchmarks' own settings. Their names and defaults are vLLM's."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from llm_proto.settings import Positive, Settings

Count = Annotated[int, Meta(ge=0, le=2**30)]


@dataclass(frozen=True, kw_only=True)
class BenchSettings(Settings):
    input_len: Annotated[Positive, "Tokens in each prompt."] = 32
    temperature: Annotated[float, Meta(ge=0, le=2), "0 is greedy."] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1), "1 is off."] = 1.0
    seed: Annotated[Count, "For the prompts."] = 0
    output_json: Annotated[str | None, "A file to write the results to."] = None


@dataclass(frozen=True, kw_only=True)
class RequestSettings(BenchSettings):
    output_len: Annotated[Positive, "Tokens to generate for each prompt."] = 128


@dataclass(frozen=True, kw_only=True)
class LatencySettings(RequestSettings):
    batch_size: Annotated[Positive, "Requests in the batch."] = 8
    num_iters: Annotated[Positive, "Batches to time."] = 30
    num_iters_warmup: Annotated[Count, "Batches to run first."] = 10


@dataclass(frozen=True, kw_only=True)
class ThroughputSettings(RequestSettings):
    input_len: Annotated[Positive, "Tokens in each prompt."] = 1024
    num_prompts: Annotated[Positive, "Requests, all sent at once."] = 1000


@dataclass(frozen=True, kw_only=True)
class StepSettings(BenchSettings):
    batch_sizes: Annotated[tuple[Positive, ...], "To time."] = (1, 2, 4, 8, 16, 32, 64, 128, 256)
    num_iters: Annotated[Positive, "Steps to time at each size."] = 10
    num_iters_warmup: Annotated[Count, "Steps to run first."] = 2
    plot: Annotated[str | None, "An image file for step time against batch size."] = None
