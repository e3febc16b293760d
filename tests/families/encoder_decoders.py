"""Small seeded encoder-decoder checkpoints, and what transformers makes of them."""

import torch
import transformers

from tests.models import EOS, VOCAB, randomize, save_tokenizer

START, BOS = 257, 258
_SHARED = {"vocab_size": VOCAB, "eos_token_id": EOS, "decoder_start_token_id": START}
_T5 = _SHARED | {
    "d_model": 72,
    "d_kv": 16,
    "d_ff": 100,
    "num_heads": 4,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "relative_attention_num_buckets": 12,
    "relative_attention_max_distance": 41,
}
ENCODER_DECODERS = {
    "bart": lambda: transformers.BartConfig(
        **_SHARED,
        d_model=64,
        encoder_layers=3,
        encoder_attention_heads=2,
        encoder_ffn_dim=70,
        decoder_layers=2,
        decoder_attention_heads=4,
        decoder_ffn_dim=100,
        scale_embedding=True,
        max_position_embeddings=600,
        forced_eos_token_id=None,
    ),
    "t5": lambda: transformers.T5Config(**_T5),
    "flan-t5": lambda: transformers.T5Config(
        **_T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False
    ),
    "mt5": lambda: transformers.MT5Config(**_T5),
}


def save_encoder_decoder(family, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(ENCODER_DECODERS[family]())
    if family == "flan-t5":
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
    for name, parameter in randomize(model).named_parameters():
        if "relative_attention_bias" in name:
            parameter.data *= 10
        if name.endswith("Attention.q.weight"):  # T5 has no other scale on its attention scores
            parameter.data /= 4
    if family == "bart":
        model.generation_config.forced_bos_token_id = BOS
    model.save_pretrained(folder)
    frame = "<s> $A </s>" if family == "bart" else "$A </s>"
    save_tokenizer(folder, None, ["<start>", "<s>", "</s>"], frame)


def their_model(name):
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)


@torch.no_grad()
def their_logprobs(model, result):
    """The logprobs of the whole vocabulary, in the place of each of a result's output tokens."""
    decoded = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids[:-1]])
    logits = model(
        torch.tensor([result.encoder_prompt_token_ids]), decoder_input_ids=decoded
    ).logits
    return logits[0, len(result.prompt_token_ids) - 1 :].log_softmax(-1)
