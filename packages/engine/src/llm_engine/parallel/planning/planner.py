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
    DeploymentEstimator,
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
_NEED_ONE_STAGE = ("self_draft", "eagle", "eagle3", "medusa", "mtp")


@dataclass(frozen=True)
class PlanningGoal:
    """The traffic to plan for. The best plan gives the most output tokens within both bounds."""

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

    def slo_ratio(self, speed: SpeedEstimate) -> float:
        """The worse of the two latencies over its bound. Above 1, a bound is missed."""
        return max(speed.ttft / self.ttft, speed.tpot / self.tpot)


class DeploymentOption(NamedTuple):
    """One deployment that fits, with its estimates."""

    deployment: Deployment
    memory: MemoryEstimate
    speed: SpeedEstimate
    meets_slos: bool


class DeploymentPlan(NamedTuple):
    """The deployments that fit a machine, and the lengths that they were estimated for."""

    lengths: RequestLengths
    context: int  # that every option has room for
    # Best first. Those that miss a bound come last, the nearest first.
    options: list[DeploymentOption]


def best_parallel_config(loader: ModelLoader, settings: EngineSettings) -> ParallelConfig:
    """Choose for one worker with all the devices that this process may use. It times nothing."""
    if ParallelConfig().applied_to(settings) != replace(settings, parallel="manual"):
        raise SetupError(
            "--parallel auto chooses the parallel sizes itself. Give either it or the sizes."
        )
    if not loader.is_parallel or (machine := detect(settings)).units == 1:
        return ParallelConfig()
    plan = make_plan(loader, machine, settings, PlanningGoal(replicas=1))
    return plan.options[0].deployment.parallel


def make_plan(
    loader: ModelLoader, machine: Machine, settings: EngineSettings, goal: PlanningGoal
) -> DeploymentPlan:
    """Estimate and rank every deployment. Raises `SetupError` if nothing fits."""
    profile, context = ModelProfile(loader, kv_bytes(settings)), loader.max_model_len
    if profile.has_states:
        ParallelConfig.of(settings).check_states()
    deployments = list(filter(goal.allows, _deployments(profile, machine, settings, goal)))

    def estimate(context: int) -> tuple[RequestLengths, list[DeploymentEstimator]]:
        lengths, estimators = goal.lengths(context), []
        lengths = lengths if TASKS[loader.task].generates else lengths._replace(output=1)
        for deployment in deployments:
            with suppress(SetupError):  # the engine would refuse it
                ParallelConfig.of(deployment.parallel.applied_to(settings))
                estimators.append(
                    DeploymentEstimator(profile, machine, settings, deployment, lengths)
                )
        return lengths, estimators

    lengths, estimators = estimate(context)
    if not estimators:
        raise SetupError(
            f"No layout with these sizes can run this model on {machine.nodes * machine.units} x "
            f"{machine.name}. Ask for fewer replicas, ranks or --threads."
        )
    roomiest = max(estimators, key=lambda one: (one.memory.pool_tokens, -one.memory.weights))
    if roomiest.memory.pool_tokens < context:
        room = int(roomiest.memory.pool_tokens)
        if settings.max_model_len or room < (goal.input_len or 1) + (goal.output_len or 1):
            widths = loader.quantization.widths(weight_bytes(settings))
            whole = profile.stages(ParallelConfig())[0].weight_bytes(widths)
            raise _no_room(roomiest, machine, whole, context)
        # The engine, too, then serves what its pool holds.
        lengths, estimators = estimate(context := room)
    options = [_option(each, goal) for each in estimators if each.memory.pool_tokens >= context]
    if not (found := list(filter(None, options))):
        most = max(each.most_streams * each.deployment.replicas for each in estimators)
        raise SetupError(
            f"No layout runs {goal.streams:,} streams at once: the KV pool and --max-num-seqs "
            f"allow at most {most:,}."
        )

    def order(option: DeploymentOption) -> tuple[float, float, int]:
        slo_ratio, ranks = max(goal.slo_ratio(option.speed), 1), option.deployment.parallel.size
        return slo_ratio, -option.speed.tokens_per_second, ranks

    return DeploymentPlan(lengths, context, sorted(found, key=order))


def _option(estimator: DeploymentEstimator, goal: PlanningGoal) -> DeploymentOption | None:
    replicas = estimator.deployment.replicas
    most = estimator.most_streams * replicas
    if goal.streams and goal.streams > most:
        return None
    loads = range(replicas, most + 1, replicas)
    over = bisect_left(
        loads, True, key=lambda streams: goal.slo_ratio(estimator.speed(streams)) > 1
    )
    speed = estimator.speed(goal.streams or loads[max(over - 1, 0)])
    return DeploymentOption(
        estimator.deployment, estimator.memory, speed, goal.slo_ratio(speed) <= 1
    )


def _deployments(
    profile: ModelProfile, machine: Machine, settings: EngineSettings, goal: PlanningGoal
) -> Iterator[Deployment]:
    """The deployments to estimate.

    A replica lies within a node, or has as many ranks on each of the fewest that can hold it.
    """
    units = 1 if machine.is_gpu else settings.threads
    shared = min(machine.units, max(_MOST_CPU_RANKS, goal.replicas or 1))
    node_ranks = max(machine.units // units, 1) if units else shared  # that a node has room for
    most_ranks = min(node_ranks * machine.nodes, _MOST_RANKS)
    for parallel in _parallel_configs(profile, settings, most_ranks):
        spans = [n for n in range(1, machine.nodes + 1) if parallel.size <= n * node_ranks]
        spans = [n for n in spans if parallel.size % n == 0]
        # Ranks that share out a node's cores gain by each further node.
        for nodes in spans[:1] if units else spans:
            in_node, groups = parallel.size // nodes, machine.nodes // nodes
            most = groups * (node_ranks // in_node if nodes == 1 else 1)
            if goal.replicas:
                counts = [goal.replicas] if goal.replicas <= most else []
            else:
                counts = [most] if units else list(range(groups, most + 1, groups))
                counts = sorted({min(count, goal.streams or count) for count in counts})
            for replicas in counts:
                own = units or machine.units // (in_node * -(-replicas // groups))
                yield Deployment(parallel, replicas, nodes, own)


def _parallel_configs(
    profile: ModelProfile, settings: EngineSettings, most: int
) -> Iterator[ParallelConfig]:
    drafts = settings.speculative_config
    is_flat = profile.has_encoder or (drafts is not None and drafts.method in _NEED_ONE_STAGE)
    for tensor in range(1, most + 1):
        experts = [False, True] if profile.has_experts and tensor > 1 else [False]
        contexts = [size for size in range(1, tensor + 1) if tensor % size == 0]
        contexts = [1] if profile.has_states or profile.has_encoder else contexts
        stages = range(1, 1 + (1 if is_flat else most // tensor))
        for pipeline, context, has_whole in product(stages, contexts, experts):
            is_asked = context in (1, settings.decode_context_parallel_size)
            if is_asked or profile.kv_share(tensor, context) < profile.kv_share(tensor, 1):
                yield ParallelConfig(tensor, pipeline, context, has_whole)


def _no_room(
    roomiest: DeploymentEstimator, machine: Machine, weights: int, context: int
) -> SetupError:
    parallel, memory = roomiest.deployment.parallel, roomiest.memory
    start = f"No layout fits on {machine.nodes * machine.units} x {machine.name}"
    more = "more GPUs" if machine.is_gpu else "more memory"
    if memory.pool_tokens:
        return SetupError(
            f"{start}: the largest KV pool ({parallel}) holds about {memory.pool_tokens:,} "
            f"tokens, and the context length is {context:,}. Lower --max-model-len, or use {more}."
        )
    return SetupError(
        f"{start}: the weights take {weights / 2**30:,.1f} GiB, and at best "
        f"{memory.weights / 2**30:,.1f} GiB of a rank ({parallel}). That leaves no room for the "
        f"KV pool in a {'GPU' if machine.is_gpu else 'node'}'s {machine.memory / 2**30:,.1f} GiB. "
        f"Use {more}, or a smaller model."
    )
