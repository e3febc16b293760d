"""Settles `--parallel auto` for the local workers, by asking the engine's planner."""

import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import structlog

from llm_gateway.fleet.local import require_engine
from llm_gateway.fleet.local_config import LocalWorkerSet, worker_slots
from llm_gateway.settings import ModelSettings
from llm_proto.cli import flags
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings

log = structlog.get_logger()

_SIZES = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "decode_context_parallel_size",
    "enable_expert_parallel",
)


def planned_worker_sets(
    models: Sequence[str], settings: ModelSettings, engine: EngineSettings, given: Collection[str]
) -> list[LocalWorkerSet]:
    """Ask the planner for each model's workers. `given` names the flags that the user gave.

    A model's workers all get the same sizes, since those decide the bits of its tokens.
    """
    if sizes := [name for name in _SIZES if name in given]:
        raise SetupError(
            f"--parallel auto chooses --{sizes[0].replace('_', '-')} itself. Give only one of them."
        )
    slots = worker_slots(settings)
    require_engine()
    is_counted = "data_parallel_size" in given or any(slot.role != "both" for slot in slots)
    options = [f"--num-models={len(models)}", *flags.to_flags(engine)]
    options += [f"--data-parallel-size={len(slots)}"] * is_counted
    for name, seconds in (("ttft", settings.bounds.ttft), ("tpot", settings.bounds.tpot)):
        options += [f"--slo-{name}-ms={1000 * seconds}"] * math.isfinite(seconds)
    worker_sets = []
    for index, model in enumerate(models):
        plan = ask_planner(model, options)
        best, machine = plan["best"], plan["machine"]
        log.info("layout chosen", model=model, **best)
        for note in plan["notes"]:
            log.warning("the planner has a reservation", model=model, note=note)
        own = replace(engine, parallel="manual", **{name: best[name] for name in _SIZES})
        if machine["is_gpu"] and index:
            # Workers find their GPUs by their ranks and their width, and models differ in that.
            first = machine["first_gpu"] + index * machine["units_per_node"]
            own = replace(own, device=f"cuda:{first}")
        if not is_counted:
            slots = worker_slots(replace(settings, data_parallel_size=best["data_parallel_size"]))
        worker_sets.append(LocalWorkerSet(slots, own, 0))
    return worker_sets


def ask_planner(model: str, options: list[str]) -> dict[str, Any]:
    """Run `engine-bench plan`. It times nothing, so that every start comes to the same layout."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "plan.json")
        command = [sys.executable, "-P", "-m", "llm_engine.bench", "plan", "--no-measure"]
        command += [f"--output-json={output}", *options, "--", model]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            lines = done.stderr.splitlines() or [
                f"The planner ended with status {done.returncode}."
            ]
            raise SetupError(f"--parallel auto: {lines[-1].removeprefix('engine-bench: ')}")
        plan: dict[str, Any] = json.loads(output.read_bytes())
    return plan
