"""Settles `--parallel auto` for the local workers, by asking the engine's planner."""

import json
import math
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import structlog

from llm_gateway.fleet.local import require_engine
from llm_gateway.fleet.local_config import LocalWorkerSet, worker_slots
from llm_gateway.settings import ServiceSettings
from llm_proto.cli import flags
from llm_proto.errors import SetupError

log = structlog.get_logger()

_SIZES = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "decode_context_parallel_size",
    "enable_expert_parallel",
)


def planned(workers: LocalWorkerSet, service: ServiceSettings, models: int) -> LocalWorkerSet:
    """Ask the planner for the workers of one of so many models.

    A model's workers all get the same sizes, since those decide the bits of its tokens.
    """
    config, slots = workers.config, workers.slots
    if sizes := [name for name in _SIZES if name in config.given]:
        raise SetupError(
            f"--parallel auto chooses --{sizes[0].replace('_', '-')} itself. Give only one of them."
        )
    require_engine()
    is_counted = "data_parallel_size" in config.given or any(slot.role != "both" for slot in slots)
    if config.survey is not None and config.survey.gpus:
        models = min(models, len(config.survey.gpus))  # beyond that, they share
    options = [f"--num-models={models}", *flags.to_flags(config.engine)]
    options += [f"--data-parallel-size={len(slots)}"] * is_counted
    for name, seconds in (("ttft", service.bounds.ttft), ("tpot", service.bounds.tpot)):
        options += [f"--slo-{name}-ms={1000 * seconds}"] * math.isfinite(seconds)
    plan = ask_planner(config.root, options)
    best = plan["best"]
    log.info("layout chosen", model=config.root, **best)
    for note in plan["notes"]:
        log.warning("the planner has a reservation", model=config.root, note=note)
    engine = replace(config.engine, parallel="manual", **{name: best[name] for name in _SIZES})
    if not is_counted:
        replicas = best["data_parallel_size"]
        slots = worker_slots(replace(config.settings, data_parallel_size=replicas))
    return workers._replace(config=replace(config, engine=engine), slots=slots)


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
