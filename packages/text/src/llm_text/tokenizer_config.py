"""Applies what the files beside tokenizer.json say, as transformers does."""

from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from llm_proto.errors import SetupError
from llm_proto.hub.model_files import ModelFiles

Config = dict[str, Any]

_GENERIC = ("PreTrained", "TokenizersBackend")  # classes that take tokenizer.json as it is
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# From the keys of a config to the attributes of BERT's normalizer.
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def read_config(files: ModelFiles) -> Config:
    """Merge tokenizer_config.json and special_tokens_map.json.

    The second wins only in the layout from before `added_tokens_decoder`.
    """
    own, older = map(files.read_json, ("tokenizer_config.json", "special_tokens_map.json"))
    return older | own if "added_tokens_decoder" in own else own | older


def named_tokens(config: Config) -> dict[str, str]:
    """The special tokens that have names, such as `eos_token`."""
    extra = config.get("extra_special_tokens")
    named = {name: value for name, value in config.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    return {name: text for name, value in named.items() if (text := _content(value)) is not None}


def special_tokens(config: Config) -> list[str]:
    """All special tokens: the named ones, and those that are only listed."""
    extra = config.get("extra_special_tokens")
    extra = extra if isinstance(extra, list) and extra else config.get("additional_special_tokens")
    return [*named_tokens(config).values(), *filter(None, map(_content, extra or ()))]


def add_tokens(inner: Tokenizer, config: Config, files: ModelFiles) -> None:
    """Add the tokens that fine-tunes sometimes list, or mark special, in these files alone."""
    specials = special_tokens(config)
    known = inner.get_added_tokens_decoder()
    listed = {int(i): token for i, token in (config.get("added_tokens_decoder") or {}).items()}
    if "added_tokens_decoder" not in config:
        for text, i in files.read_json("added_tokens.json").items():
            if i not in known:
                listed[i] = {"content": text, "special": text in specials}
    for i, token in sorted(listed.items()):
        options = {name: token[name] for name in _TOKEN_OPTIONS if name in token}
        added = AddedToken(token["content"], **options)
        if i not in known or (known[i].content == added.content and known[i] != added):
            inner.add_tokens([added])
    have = {token.content for token in inner.get_added_tokens_decoder().values()}
    rows = files.text_config.get("vocab_size") or 0
    for text in dict.fromkeys(specials):
        if not text or text in have:
            continue
        # A token that the model has no embedding for stays plain text.
        if inner.token_to_id(text) is not None or inner.get_vocab_size() < rows:
            inner.add_special_tokens([text])


def adjust_steps(inner: Tokenizer, config: Config) -> None:
    """Make the tokenizer split text as the config says, where tokenizer.json disagrees."""
    inner.encode_special_tokens = bool(config.get("split_special_tokens"))
    if (kind := _kind(config)) in _GENERIC:
        return
    if isinstance(normalizer := inner.normalizer, normalizers.BertNormalizer):
        for key in _BERT_OPTIONS.keys() & config.keys():
            setattr(normalizer, _BERT_OPTIONS[key], config[key])
    if kind == "T5":  # some of its files keep a space at the end of a text
        steps = pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()
        inner.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    wanted = config.get("add_prefix_space")
    if not isinstance(wanted, bool) or wanted == _adds_prefix_space(inner):
        return
    if kind in ("GPT2", "GPTNeoX", "Roberta"):
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=wanted)
    elif kind == "Llama" and has_decoder(inner, "ByteFallback"):
        scheme = "never" if not wanted else "always" if config.get("legacy") else "first"
        inner.normalizer = None
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    elif kind in ("Qwen2", "XLMRoberta"):
        raise SetupError(
            "add_prefix_space in the model's tokenizer_config.json contradicts its tokenizer.json. "
            "Load the tokenizer in transformers, and call save_pretrained to make them agree."
        )


def gives_token_types(config: Config) -> bool:
    """Whether a model gets the token types that tokenizer.json gives a pair of texts."""
    if (names := config.get("model_input_names")) is not None:
        return "token_type_ids" in names
    return _kind(config) not in (*_GENERIC, "DistilBert", "Roberta", "XLMRoberta", "Camembert")


def has_decoder(inner: Tokenizer, kind: str) -> bool:
    """Whether the tokenizer's decoder is of this kind, or is a sequence that has one.

    The library has no documented way to look into a sequence, so only this function reads a repr.
    """
    return kind in repr(inner.decoder)


def lower_case(inner: Tokenizer) -> None:
    """Lower the case as sentence-transformers does, so that special tokens keep theirs."""
    steps = [] if inner.normalizer is None else [inner.normalizer]
    inner.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])


def _kind(config: Config) -> str:
    return str(config.get("tokenizer_class")).removesuffix("Fast").removesuffix("Tokenizer")


def _adds_prefix_space(inner: Tokenizer) -> bool:
    text = inner.normalizer.normalize_str("a") if inner.normalizer else "a"
    pieces = inner.pre_tokenizer.pre_tokenize_str(text) if inner.pre_tokenizer else [(text, None)]
    return "".join(piece for piece, _ in pieces) != "a"


def _content(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
