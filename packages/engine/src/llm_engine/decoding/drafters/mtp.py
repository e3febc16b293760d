"""Drafts with the multi-token prediction (MTP) head of the target's own checkpoint."""

from dataclasses import replace

from llm_engine.decoding.drafters import heads
from llm_engine.decoding.drafters.base import DrafterFactory, TargetModel
from llm_engine.decoding.drafters.lookup_first import after_lookup
from llm_engine.models.dummy import DummyCheckpoint
from llm_engine.models.mtp import MtpCheckpoint, MtpHead
from llm_engine.models.quantization.registry import Quantization, read_config
from llm_engine.models.weights import Weights
from llm_proto.errors import SetupError
from llm_proto.hub.model_files import ModelFiles

_PRIOR = 0.7  # it was trained with the model


class NoMtpHead(SetupError):
    """The model has no MTP head to load."""


def load(target: TargetModel, files: ModelFiles) -> DrafterFactory:
    """Load the head in these files: the target's, or those of a model of the same shapes."""
    head = _head(target, files)
    return after_lookup(heads.with_own_kv("mtp", head, target, _PRIOR), target)


def _head(target: TargetModel, files: ModelFiles) -> MtpHead:
    model, backend, shard = target.model, target.backend, target.copier.shard
    if (layout := model.mtp) is None:
        raise NoMtpHead(f"No MTP head is known for this model's family, {type(model).__name__}.")
    quantizer = target.copier.loader.quantization.quantizer
    if target.is_dummy:
        source = DummyCheckpoint(backend.device, backend.dtype)
        return MtpHead(layout, Weights(source, backend, shard=shard, rounding=quantizer), model)
    quantization = Quantization.of(read_config(files), None, is_dummy=False)
    if not quantization.is_published:
        quantization = replace(quantization, quantizer=quantizer)
    checkpoint = MtpCheckpoint(layout, files, quantization)
    if not checkpoint.has_head:
        raise NoMtpHead(
            f"{files.name!r} has no MTP head: it lacks the tensor {checkpoint.probe!r}. "
            "Fine-tunes and quantized copies often drop it. Name a checkpoint that has it as the "
            "model, or use another method."
        )
    return checkpoint.load(model, shard, target.check_memory)
