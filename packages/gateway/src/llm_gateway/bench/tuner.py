"""`gateway tune`: finds the batch limits that sustain the highest rate, and writes them down."""

import dataclasses
import itertools
import json
from pathlib import Path
from typing import NamedTuple

import msgspec
import yaml

from llm_gateway.bench import results, tables
from llm_gateway.bench.client import BenchClient, BenchTarget
from llm_gateway.bench.files import writable, writing
from llm_gateway.bench.load import LoadGenerator, LoadLevel
from llm_gateway.bench.results import Figures
from llm_gateway.bench.search import highest_rate
from llm_gateway.bench.server import serving
from llm_gateway.bench.settings import GoalSettings, RequestSettings, TuneSettings, WorkloadSettings
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings

# A queue that grows by more than this share of a trial's length would break any bound in time.
_MOST_BACKLOG = 0.25


class BatchLimits(NamedTuple):
    """One candidate's --max-num-seqs and --max-num-batched-tokens. None is the default."""

    max_num_seqs: int | None
    max_num_batched_tokens: int | None

    def cells(self) -> list[str]:
        return [str(limit or "default") for limit in self]

    def __str__(self) -> str:
        return "{} seqs, {} tokens".format(*self.cells())


class Tuner:
    """One invocation of `gateway tune`. It starts a server for each candidate."""

    def __init__(
        self,
        model: str,
        engine: EngineSettings,
        settings: TuneSettings,
        requests: RequestSettings,
        workload: WorkloadSettings,
        goal: GoalSettings,
    ) -> None:
        if not goal.goodput:
            raise SetupError("Give the bounds to tune for, as in: --goodput ttft:3x tpot:5x")
        self._model, self._engine, self._settings, self._goal = model, engine, settings, goal
        self._output = writable(Path(settings.output))
        self._json = writable(Path(settings.result_filename)) if settings.result_filename else None
        # A server has to know the bounds to schedule by them, and they may differ by class.
        client = BenchClient(dataclasses.replace(requests, send_slo_headers=True), workload)
        revision = None if requests.tokenizer else engine.revision
        self._generator = LoadGenerator(
            client, requests.tokenizer or model, workload, goal, revision
        )
        self._trials: list[tuple[BatchLimits, Figures]] = []
        self._best: tuple[BatchLimits, float] | None = None

    def run(self) -> None:
        given, *others = self._candidates()
        self._search(given)
        for limits in others:
            try:
                self._search(limits)
            except SetupError as error:  # too little memory for these limits, perhaps
                print(f"{limits}: skipped. {error}", flush=True)
        rows = [
            ([*limits.cells(), f"{t['request_rate']:.3g}", "yes" if t["sustained"] else "no"], t)
            for limits, t in self._trials
        ]
        tables.show_points("Trials", ["Seqs", "Tokens", "Rate", "Kept"], rows)
        if not self._best:
            raise SetupError("No limits met the bounds at any rate that was tried. Loosen them.")
        limits, rate = self._best
        print(f"Best: {limits}, at {rate:.3g} requests/s.")
        print(f"Serve it with: gateway serve --config {self._output}")

    def _candidates(self) -> list[BatchLimits]:
        """The limits to try. The engine's own go first, for the unloaded figures and ties."""
        given = BatchLimits(self._engine.max_num_seqs, self._engine.max_num_batched_tokens)
        searched = self._settings.search_max_num_seqs, self._settings.search_max_num_batched_tokens
        choices = [[fixed] if fixed else each for fixed, each in zip(given, searched, strict=True)]
        grid = [BatchLimits(s, tokens) for s, tokens in itertools.product(*choices) if s <= tokens]
        return list(dict.fromkeys([given, *grid]))

    def _search(self, limits: BatchLimits) -> None:
        """Find these limits' highest rate. If they cannot beat the best, one trial ends it."""
        generator, precision = self._generator, self._settings.precision
        with serving(self._config(limits)) as url:
            target = BenchTarget(url, self._model)
            generator.warm_up(target)
            if not generator.unloaded:
                generator.set_bounds(target, always_measure=True)
                tables.show_bounds(generator.bounds, generator.unloaded)
            one_by_one = 1000 / max(each["e2el"] for each in generator.unloaded.values())
            rate = highest_rate(
                lambda rate: self._sustains(target, limits, rate),
                self._best[1] * (1 + precision) if self._best else one_by_one,
                precision,
                give_up=self._best is not None,
            )
        if rate:
            self._best = limits, rate
        self._save()  # each time, so that Ctrl-C keeps the best so far

    def _sustains(self, target: BenchTarget, limits: BatchLimits, rate: float) -> bool:
        generator = self._generator
        requests = max(self._settings.min_prompts, round(rate * self._settings.duration))
        run = generator.run(target, LoadLevel(rate, requests=requests), generator.draw_seeds())
        figures = results.summarize(*run, generator.bounds, [99])
        prefill = max(each["ttft"] for each in generator.unloaded.values())
        backlog = ((figures["p99_ttft_ms"] or 0) - prefill) / 1000
        keeps_up = backlog <= _MOST_BACKLOG * requests / rate
        sustained = bool(keeps_up and figures["least_attainment"] >= self._goal.attainment)
        self._trials.append((limits, {"request_rate": rate, "sustained": sustained, **figures}))
        note = "" if keeps_up else ", and the queue grew"
        print(
            f"{limits}, {rate:.3g}/s: {figures['least_attainment']:.0%} attained{note}", flush=True
        )
        return sustained

    def _config(self, limits: BatchLimits) -> str:
        defaults = dataclasses.asdict(EngineSettings())
        values = {"model": self._model} | dataclasses.asdict(self._engine) | limits._asdict()
        for metric in ("ttft", "tpot"):
            each = {bounds.get(metric) for bounds in self._generator.bounds.values()}
            if len(each) == 1 and None not in each:
                values[f"slo_{metric}_ms"] = each.pop()
        changed = {k.replace("_", "-"): v for k, v in values.items() if v != defaults.get(k)}
        return yaml.safe_dump(msgspec.to_builtins(changed), sort_keys=False)

    def _save(self) -> None:
        bounds, best = self._generator.bounds, None
        if self._best:
            limits, rate = self._best
            best = limits._asdict() | {"request_rate": rate}
            notes = [f"From gateway tune: it sustained {rate:.3g} requests/s within these bounds."]
            notes += [
                f"  {kind}: " + ", ".join(f"{metric} {ms:g} ms" for metric, ms in each.items())
                for kind, each in bounds.items()
                if each
            ]
            if any(each != next(iter(bounds.values())) for each in bounds.values()):
                notes.append("Where they differ, clients send x-slo-ttft-ms and x-slo-tpot-ms.")
            with writing(self._output):
                header = "".join(f"# {note}\n" for note in notes)
                self._output.write_text(header + self._config(limits), encoding="utf-8")
        if self._json:
            content = {
                "model_id": self._model,
                "bounds_ms": bounds,
                "unloaded_ms": self._generator.unloaded,
                "best": best,
                "trials": [limits._asdict() | trial for limits, trial in self._trials],
            }
            with writing(self._json):
                self._json.write_text(json.dumps(content, indent=2) + "\n")
