"""Measures the acceptance of a server's drafts in a run, from vLLM's counters in `/metrics`."""

from collections import Counter

import aiohttp
import anyio
from prometheus_client.parser import text_string_to_metric_families

from llm_gateway.bench.client import BenchClient, BenchTarget
from llm_gateway.bench.results import Figures
from llm_proto.transport.channel import HEARTBEAT_SECONDS

_PREFIX = "vllm:spec_decode_num_"
_SECONDS = 5.0

Counts = Counter[tuple[str, str]]  # by name and position


async def read_counts(client: BenchClient, target: BenchTarget) -> Counts:
    """The counters, summed over the model's workers; empty if the server reports no drafts."""
    if await _scrape(client, target):
        await anyio.sleep(1.2 * HEARTBEAT_SECONDS)  # a gateway's counters are that far behind
        return await _scrape(client, target)
    return Counts()


def acceptance(before: Counts, after: Counts) -> Figures:
    """The figures between two readings. They have vLLM's keys, so the rate is a percentage."""
    change = after - before
    drafts, tokens, accepted = (
        change[name, ""] for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    places = sorted((place for name, place in after if place.isdecimal()), key=int)
    by_place = [change["accepted_tokens_per_pos", place] / (drafts or 1) for place in places]
    return {
        "spec_decode_num_drafts": drafts if after else None,
        "spec_decode_draft_tokens": tokens if after else None,
        "spec_decode_accepted_tokens": accepted if after else None,
        "spec_decode_acceptance_rate": 100 * accepted / tokens if tokens else None,
        "spec_decode_acceptance_length": 1 + accepted / drafts if drafts else None,
        "spec_decode_per_position_acceptance_rates": by_place,
    }


async def _scrape(client: BenchClient, target: BenchTarget) -> Counts:
    counts, limit = Counts(), aiohttp.ClientTimeout(_SECONDS)
    try:
        async with (
            client.connect() as http,
            http.get(f"{target.url}/metrics", timeout=limit) as reply,
        ):
            lines = [line for line in (await reply.text()).splitlines() if line.startswith(_PREFIX)]
        families = text_string_to_metric_families("\n".join(lines))
        samples = [s for f in families for s in f.samples if s.name.endswith("_total")]
        own = [s for s in samples if s.labels.get("model_name") == target.model]
        for sample in own or samples:
            name = sample.name.removeprefix(_PREFIX).removesuffix("_total")
            counts[name, sample.labels.get("position", "")] += int(sample.value)
    except (aiohttp.ClientError, OSError, ValueError, OverflowError):
        return Counts()
    return counts
