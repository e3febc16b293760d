"""LoRA adapters on a hybrid's projections, against transformers with the adapter merged."""

import peft
import pytest
import torch
import transformers

from llm_engine import LLM, InvalidRequest, LoRARequest, SamplingParams
from tests.engine.test_same_tokens import bits
from tests.models import random_prompts
from tests.parallel.ranks import started

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
(PROMPT,) = random_prompts([70])


def adapt(folder, into, targets=None):
    """Saves an adapter, by default of every linear layer that can take one. Returns it merged."""
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    targets = targets or [
        name
        for name, module in base.named_modules()
        if isinstance(module, torch.nn.Linear)
        and not name.endswith(("lm_head", "kv_b_proj", "router", "router.layer"))
    ]
    kind, base.config.model_type = base.config.model_type, "any"  # or peft refuses an out_proj
    config = peft.LoraConfig(r=6, lora_alpha=4, init_lora_weights=False, target_modules=targets)
    model = peft.get_peft_model(base, config).eval()
    base.config.model_type = kind
    model.save_pretrained(into)
    return model.merge_and_unload()


def run(llm, *loras):
    return llm.generate([PROMPT] * len(loras), GREEDY, lora_request=list(loras), use_tqdm=False)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("lfm2", ""),
        ("granite-hybrid", ""),
        ("nemotron-h-moe", ""),
        ("jamba", "tp2"),
        ("kimi-linear", ""),  # some of its modules have other names in a checkpoint
    ],
)
def test_an_adapter_of_every_linear_layer(tiny, tmp_path, family, layout):
    merged, lora = adapt(tiny(family), tmp_path), LoRARequest("a", 1, tmp_path)
    with started(tiny(family), layout, enable_lora=True) as llm:
        (plain,), (adapted,), again = run(llm, None), run(llm, lora), run(llm, lora, None)
    # Each resumes from its own checkpoint, and never from the other's.
    assert adapted.num_cached_tokens == 0 < again[0].num_cached_tokens
    assert bits(again) == bits([adapted, plain])
    output = adapted.outputs[0]
    with torch.no_grad():
        scores = merged(torch.tensor([PROMPT + output.token_ids])).logits[0, 69:-1].log_softmax(-1)
    assert output.token_ids == scores.argmax(-1).tolist()
    assert output.cumulative_logprob == pytest.approx(float(scores.amax(-1).sum()), abs=1e-3)
    assert output.cumulative_logprob != pytest.approx(plain.outputs[0].cumulative_logprob, abs=0.02)


def test_an_adapter_of_a_module_that_rounding_cuts_in_two(tiny, tmp_path, monkeypatch):
    """Mamba-2's time steps are a layer of their own. None is rounded, to compare closely."""
    monkeypatch.setattr("llm_engine.models.weights.Weights.rounds", True)
    test_an_adapter_of_every_linear_layer(tiny, tmp_path, "granite-hybrid", "")


def test_an_adapter_of_a_convolution_is_refused_by_name(tiny, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny("granite-hybrid"))
    channels = base.model.layers[0].mamba.conv1d.groups  # peft wants a rank for each
    config = peft.LoraConfig(r=6, rank_pattern={"conv1d": channels}, target_modules=["conv1d"])
    with pytest.warns(UserWarning, match="groups"):
        peft.get_peft_model(base, config).save_pretrained(tmp_path)
    with pytest.raises(InvalidRequest, match=r"no model\.layers\.0\.mamba\.conv1d that can take"):
        run(LLM(tiny("granite-hybrid"), enable_lora=True), LoRARequest("a", 1, tmp_path))
