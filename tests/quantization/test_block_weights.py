"""Weights in the block formats keep their values when they are cut, joined and stacked."""

import pytest
import torch

from llm_engine.backends.ops.packed import pack_quantized, weight_of
from llm_engine.backends.parameters import Activation
from llm_engine.backends.quantized import Coding, concatenate
from tests.quantization.blocks import FORMATS, block_weight


@pytest.mark.parametrize("coding", FORMATS)
def test_a_rank_can_keep_any_columns(coding):
    weight, plain = block_weight(coding, 6, 768)
    for start, stop in [(0, 768), (256, 768), (384, 768), (0, 200), (96, 416), (240, 530)]:
        part = weight.cut(range(start, stop))
        assert torch.equal(part.widened(), plain[:, start:stop])
        assert (part.order is None) == (start % 32 == 0)


@pytest.mark.parametrize("coding", FORMATS)
def test_the_reference_packs_a_stack(coding):
    weights, plains = zip(*(block_weight(coding, 4, 288) for _ in range(3)), strict=True)
    stack = concatenate(weights).stacked(3)
    matrix = pack_quantized(stack, None, Activation.NONE, torch.device("cpu"))
    assert torch.equal(weight_of(matrix), torch.stack(plains))
    assert torch.equal(weight_of(matrix, 1), plains[1])


def test_unlike_gguf_types_are_joined_and_stay_known():
    codings = Coding.Q4_K, Coding.Q4_K, Coding.Q6_K, Coding.Q8_0
    weights, plains = zip(*(block_weight(coding, 4, 512) for coding in codings), strict=True)
    whole = concatenate([weight.cut(range(128, 512)) for weight in weights])
    assert torch.equal(whole.widened(), torch.cat(plains)[:, 128:])
    assert [(part.coding, part.shape[0]) for part in whole.parts] == [
        (Coding.Q4_K, 8),
        (Coding.Q6_K, 4),
        (Coding.Q8_0, 4),
    ]
    assert not whole[torch.tensor([9, 1])].parts
    assert concatenate([weights[0], block_weight(Coding.MXFP4, 4, 512)[0]]) is None
