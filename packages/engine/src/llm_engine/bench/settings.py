"""The benchmarks' own settings. Their names and defaults are vLLM's."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from llm_proto.settings import Positive, Settings

Count = Annotated[int, Meta(ge=0, le=2**30)]


@dataclass(frozen=True, kw_only=True)
class BenchSettings(Settings):
    input_len: Annotated[Positive, "Tokens in each prompt."] = 32
    output_len: Annotated[Positive, "Tokens to generate for each."] = 128
    temperature: Annotated[float, Meta(ge=0, le=2), "0 is greedy."] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1), "1 is off."] = 1.0
    seed: Annotated[Count, "For the prompts."] = 0
    output_json: Annotated[str | None, "A file to write the results to."] = None


@dataclass(frozen=True, kw_only=True)
class LatencySettings(BenchSettings):
    batch_size: Annotated[Positive, "Requests in the batch."] = 8
    num_iters: Annotated[Positive, "Batches to time."] = 30
    num_iters_warmup: Annotated[Count, "Batches to run first."] = 10


@dataclass(frozen=True, kw_only=True)
class ThroughputSettings(BenchSettings):
    input_len: Annotated[Positive, "Tokens in each prompt."] = 1024
    num_prompts: Annotated[Positive, "Requests, all sent at once."] = 1000
