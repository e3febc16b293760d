"""The result of one request, and its latencies as vLLM defines them."""

from dataclasses import dataclass, field

from llm_gateway.bench.bounds import Latencies


@dataclass(slots=True)
class Outcome:
    """The result of one request. Times are in seconds, from the start of the run."""

    kind: str
    due: float
    sent: float
    chunks: list[float] = field(default_factory=list)  # when each one with `choices` came
    text: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None
    inputs: int = 0  # texts that were embedded, scored or classified
    audio_seconds: float = 0
    error: str = ""
    refused: bool = False  # an error too
    is_short: bool = False  # served, but with fewer tokens than `ignore_eos` should have forced

    def latencies(self) -> Latencies:
        """The latencies of a request that was served. A reply of one token has a TPOT of 0."""
        first, last = self.chunks[0], self.chunks[-1]
        tpot = (last - first) / (self.output_tokens - 1) if self.output_tokens > 1 else 0
        return {
            "ttft": 1000 * (first - self.sent),
            "tpot": 1000 * tpot,
            "e2el": 1000 * (last - self.sent),
        }

    def meets(self, bounds: Latencies) -> bool:
        return not self.error and all(self.latencies()[name] <= ms for name, ms in bounds.items())
