import random

import pytest
import tokenizers
import transformers

from llm_proto import InvalidRequest, SamplingParams, SetupError
from llm_proto.hub.model_files import ModelFiles
from llm_text import TextModel, Tokenizer
from llm_text.tokenizer_config import has_decoder
from tests.models import EOS, GPT2, SMOL

TEXTS = ["Hello, world!", "  two  spaces\n\n\ttab ", "héllo 世界 🎉 12345", "a<|endoftext|>b", ""]
CHAT = [
    {"role": "user", "content": "Hi <b>&"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "é?"},
]


@pytest.fixture(scope="module")
def smol_text():
    return TextModel(ModelFiles(SMOL))


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_tokens_and_their_bytes_agree_with_transformers(name):
    ours, theirs = Tokenizer(ModelFiles(name)), transformers.AutoTokenizer.from_pretrained(name)
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
    rng = random.Random(0)
    ids = [rng.randrange(rng.choice([400, len(theirs)])) for _ in range(3000)]
    assert b"".join(map(ours.token_bytes, ids)).decode(errors="replace") == theirs.decode(ids)


def test_sentencepiece_tokens_keep_their_spaces_and_bytes(edited):
    folder = edited()
    vocab = {"▁": 0, "a": 1, "▁a": 2} | {f"<0x{b:02X}>": 3 + b for b in range(256)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    steps = tokenizers.decoders
    inner.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    inner.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer(ModelFiles(str(folder)))
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode("a a 世"))).decode() == " a a 世"


def test_the_kinds_of_decoders_can_still_be_read_from_their_repr():
    inner, steps = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.decoders
    for decoder, expected in [
        (steps.ByteLevel(), [True, False]),
        (steps.Sequence([steps.Fuse(), steps.Sequence([steps.ByteFallback()])]), [False, True]),
        (steps.Metaspace(), [False, False]),
    ]:
        inner.decoder = decoder
        assert [has_decoder(inner, kind) for kind in ("ByteLevel", "ByteFallback")] == expected


FANCY = """{% for m in messages %}
  {% if loop.index > 2 %}{% break %}{% endif %}
  {% generation %}{{ m | tojson(indent=2) }}{{ eos_token }}{% endgeneration %}
{% endfor %}{{ mood }} {{ strftime_now('%Y') | length }} {{ tools is none }}"""


@pytest.mark.parametrize("template", [None, FANCY])
def test_chat_templates_render_as_in_transformers(template):
    theirs = transformers.AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        CHAT, chat_template=template, tokenize=False, add_generation_prompt=True, mood="calm"
    )
    assert TextModel(ModelFiles(SMOL), template).render_chat(CHAT, True, {"mood": "calm"}) == theirs


def test_messages_are_taken_as_clients_send_them(smol_text):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    sent = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts, "name": "x"},
        {"role": "assistant", "content": None, "refusal": None, "tool_calls": None},
    ]
    plain = [("system", "Be brief."), ("user", "a\nb"), ("assistant", "")]
    expected = smol_text.render_chat([{"role": role, "content": text} for role, text in plain])
    assert smol_text.render_chat(sent) == expected


def test_templates_run_in_a_sandbox(tiny):
    model = TextModel(ModelFiles(str(tiny())), "{{ messages.__class__.__mro__[1] }}")
    with pytest.raises(InvalidRequest, match="unsafe"):
        model.render_chat(CHAT)


def test_chat_without_a_template_names_the_fix():
    with pytest.raises(InvalidRequest, match="--chat-template"):
        TextModel(ModelFiles(GPT2)).render_chat(CHAT)


def test_defaults_and_eos_come_from_the_generation_config(edited):
    folder = edited("generation_config.json", top_k=5, max_new_tokens=9, eos_token_id=[7, 8])
    model = TextModel(ModelFiles(str(folder)))
    assert model.defaults(100) == {"top_k": 5, "max_tokens": 9}
    assert model.defaults(8)["max_tokens"] == 8
    assert model.eos_token_ids == (7, 8, EOS)


def test_a_bad_default_ends_start_up(edited):
    with pytest.raises(SetupError, match=r"generation_config.*top_p"):
        TextModel(ModelFiles(str(edited("generation_config.json", top_p=3))))


def test_every_choice_gets_a_seed_of_its_own(smol_text):
    def seeds(seed):
        choices = smol_text.lower([smol_text.encode("Hi")], SamplingParams(n=3, seed=seed))
        return [choice.request.params.seed for choice in choices]

    assert seeds(5) == [5, 6, 7]
    assert seeds(-2) == [-2, 0, 1]
    assert seeds(2**63 - 1)[1] == -(2**63)
    assert len({*seeds(None), *seeds(None)}) == 6


@pytest.mark.parametrize("start", ["", " " * 2**16], ids=["even", "sparse at first"])
def test_little_more_of_a_long_prompt_is_tokenized_than_shows_it_too_long(
    smol_text, monkeypatch, start
):
    lengths, encode, limit = [], smol_text.tokenizer.encode, 2**17
    monkeypatch.setattr(
        smol_text.tokenizer, "encode", lambda text: lengths.append(len(text)) or encode(text)
    )
    with pytest.raises(InvalidRequest, match="over 131,072 tokens"):
        smol_text.encode_within(start + "1" * 2**23, True, SamplingParams(), limit)
    assert sum(lengths) < limit * (7 if start else 2)  # each digit is a token
