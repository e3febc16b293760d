"""Puts a workload on a server, and collects what became of each request."""

import gc
import itertools
import math
import random
import secrets
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp
import anyio
from tqdm import tqdm

from llm_gateway.bench.bounds import Bound, Latencies, resolve
from llm_gateway.bench.client import BenchClient, BenchTarget
from llm_gateway.bench.outcome import Outcome
from llm_gateway.bench.prompts import PromptWriter
from llm_gateway.bench.settings import GoalSettings, WorkloadSettings
from llm_gateway.bench.workloads import WORKLOADS, Conversation, Recordings, Workload, arrivals
from llm_proto.errors import SetupError
from llm_proto.hub.model_files import ModelFiles
from llm_text import Tokenizer

# A run that ends by the clock draws its requests this many at a time.
_BATCH = 1000


@dataclass(frozen=True)
class LoadLevel:
    """How much load a run offers, and when it ends."""

    rate: float = math.inf
    concurrency: int | None = None
    requests: int | None = None  # if none, then `seconds` ends the run
    seconds: float = math.inf

    def __str__(self) -> str:
        parts = [f"{self.rate:.3g}/s"] if math.isfinite(self.rate) else []
        parts += [f"{self.concurrency} at once"] if self.concurrency else []
        return ", ".join(parts) or "all at once"


class LoadRun(NamedTuple):
    """The outcomes of one run, and how long it took."""

    outcomes: list[Outcome]
    seconds: float


class RunSeeds(NamedTuple):
    """The seeds of a run. With the same load, they give the same requests at the same times."""

    order: int
    words: int


class LoadGenerator:
    """Sends a workload's conversations to a server, at a given level of load."""

    def __init__(
        self,
        client: BenchClient,
        tokenizer: str,
        settings: WorkloadSettings,
        goal: GoalSettings,
        revision: str | None = None,
        quiet: bool = False,
    ) -> None:
        if settings.dataset_path and settings.dataset_name not in ("sharegpt", "audio"):
            raise SetupError("--dataset-path needs --dataset-name sharegpt or audio.")
        self._workload: Workload
        self._count: Callable[[str], int]
        if settings.dataset_name == "audio":
            self._workload, self._count = Recordings(settings), lambda text: 0
        else:
            writer = _writer(tokenizer, revision)
            self._workload = WORKLOADS[settings.dataset_name](settings, writer, client.is_chat)
            self._count = writer.count
        self._wanted = [Bound.parse(text, self._workload.kinds) for text in goal.goodput]
        self._client, self._settings, self._goal, self._quiet = client, settings, goal, quiet
        seed = settings.prompt_seed
        self._words = random.Random(secrets.randbits(64) if seed is None else seed)
        self.unloaded: dict[str, Latencies] = {}
        self.bounds: dict[str, Latencies] = {kind: {} for kind in self._workload.kinds}

    def draw_seeds(self, round_: int = 0) -> RunSeeds:
        return RunSeeds(self._settings.seed + round_, self._words.getrandbits(64))

    def warm_up(self, target: BenchTarget) -> None:
        """Send requests of each class, which also shows that the server takes them at all."""
        count = 1 + math.ceil(self._settings.num_warmups / len(self.bounds) / self._workload.turns)
        self._sample(target, count, "warm-up")

    def set_bounds(self, target: BenchTarget, always_measure: bool = False) -> None:
        if always_measure or any(bound.is_multiple for bound in self._wanted):
            outcomes = self._sample(target, self._goal.num_unloaded, "unloaded")
            for kind in self.bounds:
                seen = [outcome.latencies() for outcome in outcomes if outcome.kind == kind]
                self.unloaded[kind] = {m: statistics.median(s[m] for s in seen) for m in seen[0]}
        self.bounds = resolve(self._wanted, self._workload.kinds, self.unloaded)

    def run(self, target: BenchTarget, load: LoadLevel, seeds: RunSeeds) -> LoadRun:
        order, words = map(random.Random, seeds)
        plan: Iterable[tuple[float, Conversation]]
        if load.requests:
            conversations = list(self._workload.conversations(load.requests, order, words))
            span = load.requests / load.rate
            times = arrivals(len(conversations), span, self._settings.burstiness, order)
            plan = zip(times, conversations, strict=True)
        else:
            batches = (
                self._workload.conversations(_BATCH, order, words) for _ in itertools.count()
            )
            plan = ((math.nan, conversation) for batch in batches for conversation in batch)
        return self._send(target, plan, load, self.bounds, str(load))

    def _sample(self, target: BenchTarget, count: int, title: str) -> list[Outcome]:
        """Send requests one at a time, with no bounds for the server to refuse them by."""
        conversations = list(self._workload.samples(count, *map(random.Random, self.draw_seeds())))
        load = LoadLevel(concurrency=1, requests=sum(map(len, conversations)))
        outcomes = self._send(
            target, ((0, conversation) for conversation in conversations), load, {}, title
        ).outcomes
        for outcome in outcomes:
            if outcome.error:
                raise SetupError(
                    f"{target.url} did not serve a {outcome.kind} request by itself: "
                    f"{outcome.error.rstrip('.')}."
                )
        return outcomes

    def _send(
        self,
        target: BenchTarget,
        plan: Iterable[tuple[float, Conversation]],
        load: LoadLevel,
        bounds: Mapping[str, Latencies],
        title: str,
    ) -> LoadRun:
        """Send each conversation when it is due; one that is due at NaN, when there is room."""
        outcomes: list[Outcome] = []
        start = 0.0

        def clock() -> float:
            return time.perf_counter() - start

        async def converse(
            http: aiohttp.ClientSession,
            conversation: Conversation,
            due: float,
            room: anyio.Semaphore,
        ) -> None:
            history: list[str] = []
            has_failed = False
            for turn in conversation:
                outcomes.append(outcome := Outcome(turn.kind, due, clock()))
                if has_failed:
                    outcome.error = "an earlier turn was not served"
                else:
                    limits, count = bounds.get(turn.kind, {}), self._count
                    await self._client.ask(
                        http, target, history, turn, limits, outcome, clock, count
                    )
                history += [turn.text, outcome.text]
                has_failed, due = bool(outcome.error), clock()
                bar.update()
            room.release()

        async def send_all() -> float:
            nonlocal start
            room = anyio.Semaphore(load.concurrency or sys.maxsize, fast_acquire=True)
            async with self._client.connect() as http, anyio.create_task_group() as tasks:
                start = time.perf_counter()
                for due, conversation in plan:
                    if (early := due - clock()) > 0:
                        await anyio.sleep(early)
                    await room.acquire()
                    if clock() >= load.seconds:
                        break
                    tasks.start_soon(
                        converse, http, conversation, clock() if math.isnan(due) else due, room
                    )
            return clock()

        hidden = self._quiet or None  # None hides it where stderr is no terminal
        bar: tqdm[Any]
        with tqdm(desc=title, total=load.requests, unit="req", leave=False, disable=hidden) as bar:
            gc.collect()
            gc.freeze()  # a full collection would show as a gap in every stream
            try:
                return LoadRun(outcomes, anyio.run(send_all, backend_options={"use_uvloop": True}))
            finally:
                gc.unfreeze()


def _writer(tokenizer: str, revision: str | None) -> PromptWriter:
    try:
        return PromptWriter(Tokenizer(ModelFiles(tokenizer, revision)))
    except SetupError as error:
        raise SetupError(f"Prompts need the model's --tokenizer. {error}") from None
