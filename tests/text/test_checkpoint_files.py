"""The files beside a checkpoint's weights mean here what they mean to transformers."""

import fnmatch
import json
import shutil

import huggingface_hub
import pytest
import tokenizers
import transformers

from llm_proto import SetupError
from llm_proto.hub.model_files import ModelFiles
from llm_text import TextModel, Tokenizer
from tests.models import GPT2

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = "Hé, 世界! <new> a <|endoftext|> cat [SEP] isn't ."
NEW = {"content": "<new>", "special": True, "lstrip": True, "normalized": False}
END = {"content": "<|endoftext|>", "special": True, "rstrip": True, "normalized": False}
CONFIG = "tokenizer_config.json"


def change(folder, name, changes):
    old = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
    (folder / name).write_text(json.dumps(old | changes))


def view(tokenizer):
    ids = tokenizer.encode(TEXT)
    return ids, tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("model", "name", "changes"),
    [
        (GPT2, CONFIG, {"add_prefix_space": True, "tokenizer_class": "GPT2Tokenizer"}),
        (GPT2, CONFIG, {"split_special_tokens": True}),
        (GPT2, CONFIG, {"added_tokens_decoder": {"50256": END, "50257": NEW}}),
        (GPT2, CONFIG, {"additional_special_tokens": ["<new>"]}),
        (GPT2, CONFIG, {"extra_special_tokens": {"image_token": "<new>"}}),
        (GPT2, "special_tokens_map.json", {"pad_token": "cat"}),
        (GPT2, "added_tokens.json", {"<new>": 50257}),
        (MINILM, CONFIG, {"do_lower_case": False}),
        (MINILM, CONFIG, {"strip_accents": False}),
        (MINILM, CONFIG, {"tokenize_chinese_chars": False}),
        (MINILM, CONFIG, {"clean_up_tokenization_spaces": True}),
    ],
)
def test_tokenizer_keys(tmp_path, model, name, changes):
    original = ModelFiles(model)
    for kept in ("config.json", "tokenizer.json", CONFIG):
        shutil.copyfile(original.folder / kept, tmp_path / kept)
    change(tmp_path, "config.json", {"vocab_size": 60_000})
    change(tmp_path, name, changes)
    expected = view(transformers.AutoTokenizer.from_pretrained(tmp_path))
    assert view(Tokenizer(ModelFiles(str(tmp_path)))) == expected != view(Tokenizer(original))


def test_a_sentencepiece_tokenizer_can_lose_its_prefix_space(edited):
    folder = edited(CONFIG, tokenizer_class="LlamaTokenizer", add_prefix_space=False)
    vocab = {"▁": 0, "a": 1, "▁a": 2}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    steps = tokenizers.normalizers
    inner.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    inner.decoder = tokenizers.decoders.ByteFallback()
    inner.save(str(folder / "tokenizer.json"))
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode("a a")
    assert Tokenizer(ModelFiles(str(folder))).encode("a a") == expected == [1, 2]


def test_a_special_token_with_no_embedding_stays_text(edited):
    folder = edited(CONFIG, pad_token="<new>")
    change(folder, "config.json", {"vocab_size": 257})
    assert len(Tokenizer(ModelFiles(str(folder))).encode("<new>")) == 5


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("idefics3", {"do_resize": False}),
        ("idefics3", {"rescale_factor": 1.0}),
        ("idefics3", {"max_image_size": {"longest_edge": 1}}),
        ("idefics3", {"size": {"shortest_edge": 64}}),
        ("qwen2-vl", {"do_normalize": False}),
        ("qwen2-vl", {"do_rescale": False}),
        ("qwen2-vl", {"merge_size": 3}),
    ],
)
def test_image_processing_that_is_not_built_is_named(edited, family, changes):
    folder = edited(family=family)
    saved = ModelFiles(str(folder)).preprocessor
    change(folder, "processor_config.json", {"image_processor": saved | changes})
    with pytest.raises(SetupError, match=next(iter(changes))):
        TextModel(ModelFiles(str(folder)))


def test_which_files_hold_the_weights(edited):
    folder = edited()
    files = ModelFiles(str(folder))
    shards = files.weight_files()
    assert len(shards) > 1
    (folder / "model.safetensors").touch()
    assert files.weight_files() == ["model.safetensors"]
    change(folder, "config.json", {"transformers_weights": "model.safetensors.index.json"})
    assert files.weight_files() == shards
    change(folder, "config.json", {"transformers_weights": "../other.safetensors"})
    with pytest.raises(SetupError, match="transformers_weights"):
        files.weight_files()


def test_templates_and_prompts_come_from_the_hub(edited, tmp_path, monkeypatch):
    remote, cache = edited(), tmp_path / "cache"
    wanted = ["additional_chat_templates/tool_use.jinja", "config_sentence_transformers.json"]
    (remote / "additional_chat_templates").mkdir()
    for name in wanted:
        (remote / name).write_text("{}")

    def download(name, allow_patterns, **_):
        for path in remote.rglob("*.*"):
            inner = path.relative_to(remote)
            if any(fnmatch.fnmatch(str(inner), pattern) for pattern in allow_patterns):
                (cache / inner).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, cache / inner)
        return cache

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    folder = ModelFiles("some/model").folder
    assert all((folder / name).is_file() for name in wanted)
