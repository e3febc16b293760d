"""A tokenizer from a GGUF file, or from a checkpoint's older files, gives the original's ids."""

import base64
import json
import random
import shutil
import subprocess

import pytest
import sentencepiece
import tiktoken
import tokenizers

from llm_proto.errors import SetupError
from llm_proto.hub.model_files import ModelFiles
from llm_proto.hub.splitting import SPLITTINGS
from llm_text import TextModel
from llm_text.tokenizer import Tokenizer
from tests.gguf_files.writer import Conversion, vocabulary_keys
from tests.models import GPT2, SMOL
from tests.truth import LEDGER, TEXTS

_PIECES = [
    *(" ", "  ", "     ", "\n", "\r\n", "\t", "\u00a0", "\u3000", "'s", "'LL", "...", "/", "1"),
    *("2024", "\u0663\u00bd", "the", " baker", "CamelCase", "\u00e9", "e\u0301", "\u4e2d\u6587"),
    *("\u0928\u092e\u0938\u094d\u0924\u0947", "\U0001f469\u200d\U0001f4bb", "\x00", "loaves."),
]
HARD = [*TEXTS, *("".join(random.Random(i).choices(_PIECES, k=12)) for i in range(300))]


def assert_same_ids(ours, encode, texts=HARD):
    for text in texts:
        assert ours.encode(text, add_special_tokens=False) == encode(text), repr(text)


@pytest.fixture
def with_keys(tiny, tmp_path):
    """The files of a GGUF model that has these keys of a tokenizer, or these beside its own."""

    def files_of(keys):
        model = Conversion(tiny())
        if "tokenizer.ggml.model" in keys:
            model.keys = {k: v for k, v in model.keys.items() if not k.startswith("tokenizer.")}
        model.keys |= keys
        return ModelFiles(str(model.write(tmp_path / "m.gguf")))

    return files_of


@pytest.fixture
def bare(tiny, tmp_path):
    """A checkpoint's folder with a config, and no tokenizer."""
    (folder := tmp_path / "bare").mkdir()
    shutil.copy(tiny() / "config.json", folder)
    return folder


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A SentencePiece model that is trained as Llama 2's was."""
    prefix = tmp_path_factory.mktemp("pieces") / "tokenizer"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*LEDGER.split("."), *HARD[:60]]),
        model_prefix=prefix,
        model_type="bpe",
        vocab_size=480,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return prefix.with_suffix(".model")


@pytest.mark.parametrize(("name", "splitting"), [(SMOL, "smollm"), (GPT2, "gpt-2")])
def test_a_byte_level_vocabulary(with_keys, name, splitting):
    original = ModelFiles(name)
    ours, theirs = (
        Tokenizer(with_keys(vocabulary_keys(original.folder, splitting))),
        Tokenizer(original),
    )
    assert_same_ids(ours, theirs.encode, [*HARD, "a <|endoftext|> b<|im_end|>\n"])
    assert ours.special_ids == theirs.special_ids
    assert all(ours.token_bytes(i) == theirs.token_bytes(i) for i in range(0, 50300, 7))


@pytest.mark.parametrize("has_scores", [True, False])
def test_a_sentencepiece_vocabulary(with_keys, pieces, has_scores):
    theirs = sentencepiece.SentencePieceProcessor(str(pieces))
    ids, kinds = range(len(theirs)), {2: theirs.is_unknown, 3: theirs.is_control, 6: theirs.is_byte}
    keys = {
        "model": "llama",
        "tokens": [theirs.id_to_piece(i) for i in ids],
        "scores": [theirs.get_score(i) if has_scores else -1000.0 for i in ids],
        "token_type": [next((k for k, test in kinds.items() if test(i)), 1) for i in ids],
        "bos_token_id": theirs.bos_id(),
    }
    ours = Tokenizer(with_keys({f"tokenizer.ggml.{key}": value for key, value in keys.items()}))
    assert_same_ids(ours, theirs.encode)
    assert ours.encode("A") == theirs.encode("A", add_bos=True)
    assert all(ours.decode(theirs.encode(text)) == text for text in HARD)


def test_every_splitting_keeps_the_text():
    text = "It's 12345 \u4e2d\u6587!\n"
    for splitting in set(SPLITTINGS.values()):
        steps = {"pre_tokenizer": splitting.pre_tokenizer}
        empty = json.loads(tokenizers.Tokenizer(tokenizers.models.BPE()).to_str())
        split = tokenizers.Tokenizer.from_str(json.dumps(empty | steps)).pre_tokenizer
        words = [word for word, _ in split.pre_tokenize_str(text)]
        assert len(words) > 3
        assert tokenizers.decoders.ByteLevel().decode(words) == text


def test_stops_templates_and_defaults_come_from_the_file(tiny, with_keys):
    keys = vocabulary_keys(tiny())
    keys["tokenizer.ggml.tokens"] += ["<|im_end|>", "<think>", "</s>", "<done>", "<s>"]
    keys["tokenizer.ggml.token_type"] += [3, 4, 1, 3, 3]
    keys |= {"tokenizer.ggml.eot_token_id": 261, "tokenizer.ggml.bos_token_id": 262}
    keys |= {"tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}"}
    model = TextModel(with_keys(keys | {"general.sampling.temp": 0.6}))
    assert set(model.eos_token_ids) == {256, 258, 261}
    assert model.render_chat([{"role": "user", "content": "Hi"}]) == "<s>Hi"
    assert model.tokenizer.encode("<think>") == [259]
    assert model.tokenizer.decode([257, 258, 259], skip_special_tokens=True) == "<think>"
    assert model.defaults(100) == {"temperature": 0.6}


@pytest.mark.parametrize(
    ("start", "keys", "first"),
    [
        ("  {% if true %}\n{% endif %}", {"add_bos_token": True}, [258]),
        ("{{ bos_token }}", {"add_bos_token": True}, [258]),
        ("<s>", {"add_bos_token": True}, [258]),
        ("", {"pre": "llama-bpe"}, [258]),
        ("", {"model": "gemma4", "add_bos_token": False}, [258]),
        ("", {}, []),
    ],
    ids=["cut", "named", "spelled", "usual", "gemma4", "none"],
)
def test_a_chat_has_one_bos_if_a_prompt_does(tiny, with_keys, start, keys, first):
    own = vocabulary_keys(tiny()) | {f"tokenizer.ggml.{key}": v for key, v in keys.items()}
    own["tokenizer.ggml.tokens"] += ["<s>", "<start_of_turn>"]
    own["tokenizer.ggml.token_type"] += [3, 1]  # as some files of Gemma 3 have it
    own["tokenizer.ggml.bos_token_id"] = 258
    own["tokenizer.chat_template"] = start + "<start_of_turn>{{ messages[0].content }}"
    model = TextModel(with_keys(own))
    chat, prompt = model.render_chat([{"role": "user", "content": "H"}]), "<start_of_turn>H"
    ids = model.tokenizer.encode(chat, add_special_tokens=False)
    assert ids == model.tokenizer.encode(prompt) == [*first, 259, model.tokenizer.token_id("H")]


def test_a_checkpoint_with_a_sentencepiece_model_is_converted_once(bare, pieces, monkeypatch):
    shutil.copy(pieces, bare)
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (bare / "tokenizer_config.json").write_text(json.dumps(config))
    Tokenizer(ModelFiles(str(bare)))
    monkeypatch.delattr(subprocess, "run")
    ours, theirs = (
        Tokenizer(ModelFiles(str(bare))),
        sentencepiece.SentencePieceProcessor(str(pieces)),
    )
    # transformers adds no space before one that is there.
    assert_same_ids(ours, theirs.encode, [text for text in HARD if not text.startswith(" ")])
    assert ours.encode("A") == theirs.encode("A", add_bos=True)


def test_a_checkpoint_with_a_vocabulary_and_merges(tmp_path):
    original = ModelFiles(GPT2)
    shutil.copy(original.folder / "config.json", tmp_path)
    tokenizers.Tokenizer.from_file(str(original.tokenizer_file())).model.save(str(tmp_path))
    assert_same_ids(Tokenizer(ModelFiles(str(tmp_path))), Tokenizer(original).encode)


def test_a_checkpoint_with_a_list_of_words(bare):
    (bare / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nbake\n##r\n")
    (bare / "config.json").write_text('{"model_type": "bert"}')
    assert Tokenizer(ModelFiles(str(bare))).encode("Baker x") == [2, 5, 6, 1, 3]


def test_kimis_ranks_are_split_as_its_code_would_and_that_does_not_run(bare):
    words = [b"el", b"lC", b"\xe4\xb8", b"\xe4\xb8\xad", b"e\xe4\xb8\xad", b"  ", b"20"]
    ranks = {token: i for i, token in enumerate([*(bytes([b]) for b in range(256)), *words])}
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()]
    (bare / "tiktoken.model").write_bytes(b"".join(lines))
    (bare / "tokenization_kimi.py").write_text("raise SystemExit('it ran')")
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {"265": {"content": "[EOS]", "special": True}},
    }
    (bare / "tokenizer_config.json").write_text(json.dumps(config))
    (pattern,) = SPLITTINGS["kimi-k2"].patterns
    theirs = tiktoken.Encoding("kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    ours = Tokenizer(ModelFiles(str(bare)))
    assert_same_ids(ours, theirs.encode)
    assert ours.encode("lCe\u4e2d[EOS]") == [*b"lCe", 259, 265]


def test_a_tokenizer_that_needs_its_own_code_is_refused(bare, pieces):
    shutil.copy(pieces, bare / "spiece.model")
    (bare / "config.json").write_text('{"model_type": "own"}')
    (bare / "own.py").write_text(f"open({str(bare / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (bare / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=r"cannot make one from its spiece\.model"):
        Tokenizer(ModelFiles(str(bare)))
    assert not (bare / "ran").exists()
