"""What only some instruction sets have, and each one's default arithmetic on a whole model."""

import pytest
import torch

from llm_engine import LLM, SamplingParams
from llm_engine.backends.cpu import CpuBackend
from llm_engine.backends.cpu.native import Kernels
from llm_engine.backends.parameters import Activation
from llm_proto.settings import EngineSettings
from tests.engine.test_kernels import fetch


@pytest.mark.parametrize("inputs", [64, 77])
def test_bf16_products_round_only_the_activations(isa, put, inputs):
    if not Kernels().has_format("bfloat16 pairs"):
        assert isa != "neon_bf16"
        pytest.skip("this set has no bf16 products")
    ours = CpuBackend(EngineSettings(bf16_products=True), torch.bfloat16)
    weight, x = torch.randn(70, inputs).bfloat16(), torch.randn(100, inputs)
    matrix = ours.pack(weight, None, Activation.NONE)
    (whole,) = fetch(ours, ours.linear(put(ours, x), matrix))
    torch.testing.assert_close(whole, x.bfloat16().float() @ weight.float().T, atol=5e-5, rtol=0)
    for rows in range(1, 15):
        assert torch.equal(fetch(ours, ours.linear(put(ours, x[-rows:]), matrix))[0], whole[-rows:])
    (table,) = fetch(ours, ours.embed(put(ours, torch.arange(70).int()), matrix))
    assert torch.equal(table, weight.float())


def test_a_model_is_near_the_reference_and_prefills_as_it_decodes(tiny, isa):
    def start(**settings):
        small = {"kv_cache_memory_bytes": 2**20, "max_num_seqs": 2, "max_num_batched_tokens": 64}
        return LLM(tiny(), dtype="bfloat16", enable_prefix_caching=False, **small, **settings)

    def scores(llm, text):
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (result,) = llm.generate(text, params, use_tqdm=False)
        return [e[t].logprob for e, t in zip(result.prompt_logprobs[1:], text[1:], strict=True)]

    ours, prompt = start(backend="cpu"), list(range(3, 33))
    assert isa in ours._engine.executor.backend.identity
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
    output = ours.generate(prompt, params, use_tqdm=False)[0].outputs[0]
    decoded = [e[t].logprob for e, t in zip(output.logprobs, output.token_ids, strict=True)]
    prefilled = scores(ours, text := [*prompt, *output.token_ids])
    assert prefilled[-6:] == decoded
    assert prefilled == pytest.approx(scores(start(backend="reference"), text), abs=0.05)
