"""Chooses the drafter when the settings name none."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import structlog

from llm_engine.decoding.drafters import mtp, self_draft
from llm_engine.decoding.drafters.base import DrafterFactory, TargetModel
from llm_engine.decoding.drafters.registry import configured, load_drafter, load_named
from llm_engine.exhaustion import out_of_memory_explained
from llm_engine.layers.mlp import Mixture
from llm_engine.models.base import is_built_in
from llm_proto.errors import SetupError
from llm_proto.speculation import SpeculativeConfig

log = structlog.get_logger()

T = TypeVar("T")

# A smaller model's step has too much beside reading weights, and 4 bits change more of its tokens.
_LEAST_WEIGHTS = 10**9
_SPARE_COPIES = 3  # the memory that must stay free, in sizes of the copy or the head


def try_mtp_head(
    target: TargetModel, pool_bytes: int, use: Callable[[DrafterFactory], T]
) -> T | None:
    """Load the checkpoint's MTP head, and return what `use` makes of it.

    If it has none, or loading or `use` raises `SetupError` on any rank, all ranks get None.
    `pool_bytes` is the size of the KV pool, if the settings give one.
    """
    backend = target.backend
    # Random weights would have no draft accepted.
    if not backend.drafts_with_mtp or target.model.mtp is None or target.is_dummy:
        return None

    def check_memory(size: int) -> None:
        _check_spare_memory(target, size, pool_bytes + _SPARE_COPIES * size)
        target.check_memory(size)

    asking = replace(target, config=SpeculativeConfig("mtp"), check_memory=check_memory)
    if (head := _if_all_can(target, lambda: load_named(asking))) is None:
        return None
    speculates, backend.speculates = backend.speculates, True  # its batches get room for drafts
    if (result := _if_all_can(target, lambda: use(configured(head, asking)))) is None:
        backend.speculates = speculates
    return result


def load_default_drafter(target: TargetModel, pool_bytes: int) -> DrafterFactory | None:
    """Load the backend's default drafter. Where self_draft would not pay or fit, that is ngram.

    `pool_bytes` is the size of the KV pool, if the settings give one.
    """
    if target.config.method == "self_draft":
        if _pays(target):
            try:
                return _load_in_spare_memory(target, pool_bytes)
            except SetupError as error:
                log.info("drafting with ngram in place of self_draft", cause=str(error))
        target = replace(target, config=SpeculativeConfig("ngram"))
    return load_drafter(target)


def _if_all_can(target: TargetModel, step: Callable[[], T]) -> T | None:
    """Take a step towards drafting with an MTP head, and log why if a rank cannot."""
    result, cause = None, "Another rank cannot use it."
    try:
        with out_of_memory_explained():
            result = step()
    except mtp.NoMtpHead:
        cause = ""
    except SetupError as error:
        cause = str(error)
    if target.on_all_ranks(result is not None):
        return result
    if cause:
        log.info("not drafting with an MTP head", cause=cause)
    return None


def _pays(target: TargetModel) -> bool:
    """Whether a step of one stream mostly reads weights, and reads no more to verify drafts.

    Each draft token has experts of its own, ranks wait for each other in a copy's pass as in the
    model's, and nothing is known of a plugin's model.
    """
    model = target.model
    return (
        is_built_in(type(model))
        and not target.is_dummy
        and not self_draft.obstacle(target)
        and target.copier.shard.tensor.size == 1
        and not any(isinstance(block.mlp, Mixture) for block in model.decoder.blocks)
        and model.parameters + model.head.matrix.parameters >= _LEAST_WEIGHTS
    )


def _load_in_spare_memory(target: TargetModel, pool_bytes: int) -> DrafterFactory:
    keep_free = pool_bytes + _SPARE_COPIES * target.copier.size
    _check_spare_memory(target, target.copier.size, keep_free)
    with out_of_memory_explained():
        return configured(self_draft.load(target, keep_free), target)


def _check_spare_memory(target: TargetModel, size: int, keep_free: int) -> None:
    if (free := target.backend.free_memory()) < keep_free + size:
        raise SetupError(
            f"As the default it needs {(keep_free + size) / 2**30:,.1f} GiB free, and "
            f"{free / 2**30:,.1f} are."
        )
