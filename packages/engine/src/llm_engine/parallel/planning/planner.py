"""Lists the ways to put a model on a machine, and orders them by their estimates."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from llm_engine.models.loading import ModelLoader
from llm_engine.parallel.config import ParallelConfig
from llm_engine.parallel.planning.estimates import (
    Deployment,
    Estimator,
    MemoryEstimate,
    RequestLengths,
    SpeedEstimate,
)
from llm_engine.parallel.planning.machine import Machine, detect, kv_bytes, weight_bytes
from llm_engine.parallel.planning.profile import ModelProfile
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings
from llm_proto.tasks import TASKS

_USUAL = RequestLengths(1024, 256)
_MOST_RANKS = 64  # of a replica
_MOST_CPU_RANKS = 8  # in a node, unless the flags ask for more
_NEED_ONE_STAGE = ("eagle", "eagle3", "medusa")


@dataclass(frozen=True)
class PlanningGoal:
    """The best deployment gives the most output tokens a second within the two bounds."""

    input_len: int | None = None
    output_len: int | None = None
    ttft: float = 2.0  # seconds
    tpot: float = 0.05
    streams: int | None = None  # by default, as many as the bounds allow
    replicas: int | None = None  # by default, as many as there is room for
    allows: Callable[[Deployment], bool] = lambda deployment: True

    def lengths(self, context: int) -> RequestLengths:
        output = self.output_len or min(_USUAL.output, context - (self.input_len or context // 2))
        prompt = self.input_len or min(_USUAL.prompt, context - output)
        if min(prompt, output) < 1 or prompt + output > context:
            raise SetupError(
                f"Input and output have {max(prompt, 1) + max(output, 1):,} tokens, but the "
                f"context length is {context:,}. Lower --input-len or --output-len."
            )
        return RequestLengths(prompt, output)

    def strain(self, speed: SpeedEstimate) -> float:
        """Over 1, it misses a bound."""
        return max(speed.ttft / self.ttft, speed.tpot / self.tpot)


class DeploymentOption(NamedTuple):
    deployment: Deployment
    footprint: MemoryEstimate
    speed: SpeedEstimate
    meets_bounds: bool


class DeploymentPlan(NamedTuple):
    lengths: RequestLengths
    context: int  # that every option has room for
    options: list[
        DeploymentOption
    ]  # best first; those that miss a bound come last, the nearest first


def best_layout(loader: ModelLoader, settings: EngineSettings) -> ParallelConfig:
    """For one worker with all the devices that this process may use. It times nothing."""
    if ParallelConfig().applied_to(settings) != replace(settings, parallel="manual"):
        raise SetupError(
            "--parallel auto chooses the parallel sizes itself. Give either it or the sizes."
        )
    if not loader.is_parallel or (machine := detect(settings)).units == 1:
        return ParallelConfig()
    return (
        make_plan(loader, machine, settings, PlanningGoal(replicas=1)).options[0].deployment.layout
    )


def make_plan(
    loader: ModelLoader, machine: Machine, settings: EngineSettings, goal: PlanningGoal
) -> DeploymentPlan:
    """Raises `SetupError` if nothing fits."""
    profile, context = ModelProfile(loader, kv_bytes(settings)), loader.max_model_len
    deployments = list(filter(goal.allows, _deployments(profile, machine, settings, goal)))

    def estimate(context: int) -> tuple[RequestLengths, list[Estimator]]:
        lengths, estimators = goal.lengths(context), []
        lengths = lengths if TASKS[loader.task].generates else lengths._replace(output=1)
        for deployment in deployments:
            with suppress(SetupError):  # the engine would refuse it
                ParallelConfig.of(deployment.layout.applied_to(settings))
                estimators.append(Estimator(profile, machine, settings, deployment, lengths))
        return lengths, estimators

    lengths, estimators = estimate(context)
    if not estimators:
        raise SetupError(
            f"No layout with these sizes can run this model on {machine.nodes * machine.units} x "
            f"{machine.name}. Ask for fewer replicas, ranks or --threads."
        )
    roomiest = max(estimators, key=lambda one: (one.footprint.pool_tokens, -one.footprint.weights))
    if (room := roomiest.footprint.pool_tokens) < context:
        if settings.max_model_len or room < (goal.input_len or 1) + (goal.output_len or 1):
            widths = loader.quantization.widths(weight_bytes(settings))
            whole = profile.stages(ParallelConfig())[0].weight_bytes(widths)
            raise _no_room(roomiest, machine, whole, context)
        # The engine, too, then serves what its pool holds.
        lengths, estimators = estimate(context := room)
    options = [_option(each, goal) for each in estimators if each.footprint.pool_tokens >= context]
    if not (found := list(filter(None, options))):
        most = max(each.most_streams * each.deployment.replicas for each in estimators)
        raise SetupError(
            f"No layout runs {goal.streams:,} streams at once: the KV pool and --max-num-seqs "
            f"allow at most {most:,}."
        )

    def order(option: DeploymentOption) -> tuple[float, float, int]:
        strain, ranks = max(goal.strain(option.speed), 1), option.deployment.layout.size
        return strain, -option.speed.tokens_per_second, ranks

    return DeploymentPlan(lengths, context, sorted(found, key=order))


def _option(estimator: Estimator, goal: PlanningGoal) -> DeploymentOption | None:
    replicas = estimator.deployment.replicas
    most = estimator.most_streams * replicas
    if goal.streams and goal.streams > most:
        return None
    loads = range(replicas, most + 1, replicas)
    over = bisect_left(loads, True, key=lambda streams: goal.strain(estimator.speed(streams)) > 1)
    speed = estimator.speed(goal.streams or loads[max(over - 1, 0)])
    return DeploymentOption(
        estimator.deployment, estimator.footprint, speed, goal.strain(speed) <= 1
    )


def _deployments(
    profile: ModelProfile, machine: Machine, settings: EngineSettings, goal: PlanningGoal
) -> Iterator[Deployment]:
    """A replica lies within a node, or has as many ranks on each of the fewest that can hold it."""
    units = 1 if machine.is_gpu else settings.threads
    shared = min(machine.units, max(_MOST_CPU_RANKS, goal.replicas or 1))
    seats = max(machine.units // units, 1) if units else shared  # for ranks, in a node
    for layout in _layouts(profile, settings, min(seats * machine.nodes, _MOST_RANKS)):
        spans = [n for n in range(1, machine.nodes + 1) if layout.size <= n * seats]
        spans = [n for n in spans if layout.size % n == 0]
        # Ranks that share out a node's cores gain by each further node.
        for nodes in spans[:1] if units else spans:
            in_node, groups = layout.size // nodes, machine.nodes // nodes
            most = groups * (seats // in_node if nodes == 1 else 1)
            if goal.replicas:
                counts = [goal.replicas] if goal.replicas <= most else []
            else:
                counts = [most] if units else list(range(groups, most + 1, groups))
                counts = sorted({min(count, goal.streams or count) for count in counts})
            for replicas in counts:
                own = units or machine.units // (in_node * -(-replicas // groups))
                yield Deployment(layout, replicas, nodes, own)


def _layouts(
    profile: ModelProfile, settings: EngineSettings, most: int
) -> Iterator[ParallelConfig]:
    drafts = settings.speculative_config
    is_flat = drafts is not None and drafts.method in _NEED_ONE_STAGE
    for tensor in range(1, most + 1):
        experts = [False, True] if profile.has_experts and tensor > 1 else [False]
        contexts = [size for size in range(1, tensor + 1) if tensor % size == 0]
        stages = range(1, 1 + (1 if is_flat else most // tensor))
        for pipeline, context, has_whole in product(stages, contexts, experts):
            is_asked = context in (1, settings.decode_context_parallel_size)
            if is_asked or profile.kv_share(tensor, context) < profile.kv_share(tensor, 1):
                yield ParallelConfig(tensor, pipeline, context, has_whole)


def _no_room(roomiest: Estimator, machine: Machine, weights: int, context: int) -> SetupError:
    layout, footprint = roomiest.deployment.layout, roomiest.footprint
    start = f"No layout fits on {machine.nodes * machine.units} x {machine.name}"
    more = "more GPUs" if machine.is_gpu else "more memory"
    if footprint.pool_tokens:
        return SetupError(
            f"{start}: the largest KV pool ({layout}) holds about {footprint.pool_tokens:,} "
            f"tokens, and the context length is {context:,}. Lower --max-model-len, or use {more}."
        )
    return SetupError(
        f"{start}: the weights take {weights / 2**30:,.1f} GiB, and at best "
        f"{footprint.weights / 2**30:,.1f} GiB of a rank ({layout}). That leaves no room for the "
        f"KV pool in a {'GPU' if machine.is_gpu else 'node'}'s {machine.memory / 2**30:,.1f} GiB. "
        f"Use {more}, or a smaller model."
    )
