"""Loads one rank's part of a model onto its device, and builds the runner for it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from llm_engine.backends.contract import Backend
from llm_engine.decoding.drafters.base import DrafterFactory, TargetModel
from llm_engine.decoding.drafters.registry import load_drafter
from llm_engine.decoding.verifier import DraftVerifier
from llm_engine.execution.inputs import LoRAInput, StepInput
from llm_engine.execution.kv_layout import KVLayout
from llm_engine.execution.media import ImageInput
from llm_engine.execution.memory import MemoryBudget, out_of_memory
from llm_engine.execution.model_runner import ModelRunner
from llm_engine.execution.output import StepOutput
from llm_engine.execution.stage import PipelineStageOutput
from llm_engine.layers.sharding import Shard
from llm_engine.models.base import Model
from llm_engine.models.footprint import WeightFootprint
from llm_engine.models.loading import ModelLoader
from llm_engine.models.lora import AdapterLibrary
from llm_engine.models.pooling import Pooling
from llm_engine.parallel.control.group import ControlGroup
from llm_engine.parallel.partition import ModelPartition
from llm_engine.tasks.embed import PoolingOutput
from llm_engine.tasks.generate import SamplingOutput
from llm_proto.errors import SetupError
from llm_proto.hub.identity import ModelIdentity
from llm_proto.hub.model_files import ModelFiles
from llm_proto.settings import EngineSettings
from llm_proto.speculation import SpeculativeConfig


class Assembly(NamedTuple):
    runner: ModelRunner
    adapters: AdapterLibrary
    drafter: DrafterFactory | None
    layout: KVLayout
    blocks: int
    parameters: int
    weight_bytes: int
    digest: bytes  # of the weights that it has read


def assemble(
    files: ModelFiles,
    loader: ModelLoader,
    settings: EngineSettings,
    backend: Backend,
    among: tuple[ControlGroup, ModelPartition] | None = None,
) -> Assembly:
    """Ranks do this in step with each other."""
    pooling, longest = loader.pooling, loader.max_model_len
    if loader.is_unchunked and backend.capacity.tokens < longest:
        backend.capacity = backend.capacity._replace(tokens=longest)
    control, shard, whole = None, Shard(), []
    if among is not None:
        control, partition = among
        control.agree({"config.json": ModelIdentity.of(files).config_digest.hex()[:12]})
        control.agree({"the backend": backend.identity, "the batch limits": str(backend.capacity)})
        if backend.device_memory:  # without that flag it makes a trial run, which needs them all
            is_given = settings.kv_cache_memory_bytes is not None
            control.agree({"--kv-cache-memory-bytes": "a size" if is_given else "none"})
        shard, whole = partition.connect(control, backend), partition.whole.attention_shapes
    memory = MemoryBudget(backend, settings)
    try:
        model, parameters, size, digest, projections = loader.load(
            backend, memory.check_weights, shard if control else None
        )
        elsewhere = set(range(len(whole))).difference(shard.layers or ())
        adapters = AdapterLibrary(backend, projections, settings, elsewhere)
        usual = backend.default_drafter if model.is_capturable else "none"
        drafter = load_drafter(
            TargetModel(
                settings.speculative_config or SpeculativeConfig(usual),
                backend,
                model,
                files,
                longest,
                settings.load_format == "dummy",
                lambda more: memory.check_weights(
                    WeightFootprint(
                        size + more,
                        parameters + more // backend.dtype.itemsize,
                        loader.quantization.name,
                    )
                ),
            )
        )
        block_size = settings.block_size * shard.context.size
        layout = KVLayout(backend, model.attention_shapes, block_size, whole=whole)
        if drafter and drafter.shapes:
            layout.add_drafter(drafter.shapes, is_stored=bool(drafter.digest))
        inputs = partial(_inputs, backend, model, adapters, settings, longest, shard.is_first)
        output, length = _output(pooling, shard.is_last), longest + bool(pooling)
        build = partial(ModelRunner, backend, model, drafter, layout, length, inputs, output)
        if control is not None and settings.load_format != "dummy":
            control.agree({"the weights": ModelIdentity.of(files).weights_sample.hex()[:12]})
        blocks = memory.count_blocks(layout, longest, build)
        runner = build(blocks := min(control.exchange(blocks)) if control else blocks)
        if backend.device_memory:
            runner.warm_up()
        if not settings.enforce_eager:
            runner.capture()
    except torch.OutOfMemoryError as error:
        raise out_of_memory(error) from None
    return Assembly(runner, adapters, drafter, layout, blocks, parameters, size, digest)


def for_task(settings: EngineSettings, loader: ModelLoader) -> EngineSettings:
    """Without what a model that embeds has no use for."""
    if not loader.pooling:
        return settings
    if settings.speculative_config and settings.speculative_config.method != "none":
        raise SetupError(
            "--speculative-config: this model gives embeddings, and generates nothing."
        )
    settings = replace(settings, speculative_config=SpeculativeConfig("none"))
    if not loader.is_unchunked:
        return settings
    if settings.scheduling_policy == "slo":
        raise SetupError(
            "--scheduling-policy slo cuts prompts up, and this model needs them whole."
        )
    return replace(settings, enable_prefix_caching=False, long_prefill_token_threshold=0)


def _inputs(
    backend: Backend,
    model: Model,
    adapters: AdapterLibrary,
    settings: EngineSettings,
    longest: int,
    is_first: bool,
) -> list[StepInput]:
    inputs: list[StepInput] = [LoRAInput(backend, adapters)] if adapters.slots else []
    if model.images is not None:
        size, cached = model.head.inputs, settings.encoder_cache_tokens
        inputs.append(ImageInput(backend, model.images, size, cached, longest, is_first))
    return inputs


def _output(pooling: Pooling | None, is_last: bool) -> Callable[[Model, DraftVerifier], StepOutput]:
    if not is_last:
        return PipelineStageOutput
    return partial(PoolingOutput, pooling) if pooling else SamplingOutput
