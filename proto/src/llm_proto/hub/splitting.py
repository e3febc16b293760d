"""How byte-level tokenizers split a text before merging, where a model's files do not say."""

from typing import Any, NamedTuple


class Splitting(NamedTuple):
    """The steps of a family's tokenizer.json that a vocabulary and its merges leave open."""

    patterns: tuple[str, ...]  # each splits the pieces that the last one left
    ignores_merges: bool = False  # a piece that is a token is taken whole
    is_nfc: bool = False
    adds_bos: bool = False

    @property
    def pre_tokenizer(self) -> dict[str, Any]:
        """The part of tokenizer.json of that name."""
        split = {"type": "Split", "behavior": "Isolated", "invert": False}
        steps = [split | {"pattern": {"Regex": pattern}} for pattern in self.patterns]
        return {"type": "Sequence", "pretokenizers": [*steps, BYTE_LEVEL]}


BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}

_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_MARKS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_MARKS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _cased_words(suffix: str = "", among: str = "") -> str:
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{among}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{among}]"
    return f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"


def _any_of(*patterns: str) -> str:
    return "|".join([*patterns, _SPACES])


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = _any_of(_SUFFIX, _LEAD + r"\p{L}+", _DIGITS, _MARKS)
_GPT4O = _any_of(_cased_words(f"{_SUFFIX}?"), _DIGITS, _MARKS_AND_SLASHES)
_QWEN2 = _any_of(_SUFFIX, _LEAD + r"\p{L}+", _DIGIT, _MARKS)
_QWEN35 = _any_of(_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_TEKKEN = _any_of(_cased_words(), _DIGIT, _MARKS_AND_SLASHES)
_KIMI = _any_of(r"\p{Han}+", _cased_words(f"{_SUFFIX}?", r"&&[^\p{Han}]"), _DIGITS, _MARKS)
_CJK = r"[\x{4E00}-\x{9FA5}\x{800}-\x{4E00}\x{AC00}-\x{D7FF}]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{2D00}-\x{2D2D}"
    r"\x{A790}-\x{AB68}\x{10570}-\x{105BC}\x{10D50}-\x{10D85}\x{16E40}-\x{1DF2A}]]+",
    r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
    r"\s+$",
    _CJK,
    _DIGIT,
)
_DEEPSEEK_V3 = (
    _DIGITS,
    r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+",
    _any_of(
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
    ),
)
_FAMILIES = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 trillion granite-docling": Splitting((_GPT2,)),
    "mpt olmo": Splitting((_GPT2,), is_nfc=True),
    "smollm starcoder refact codeshell minerva-7b mellum2": Splitting((_DIGIT, _GPT2)),
    "command-r exaone": Splitting((_DIGIT, _GPT2), is_nfc=True),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": Splitting((_GPT4,), True, adds_bos=True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_GPT4,)),
    "glm4 glm5": Splitting((_GPT4,), True),
    "qwen2 deepseek-r1-qwen": Splitting((_QWEN2,), is_nfc=True),
    "stablelm2 kormo megrez solar-open": Splitting((_QWEN2,)),
    "qwen35": Splitting((_QWEN35,), is_nfc=True),
    "laguna": Splitting((r"[^\n]+|\n+", _QWEN2)),
    "tekken pixtral": Splitting((_TEKKEN,), True, adds_bos=True),
    "gpt-4o llama4": Splitting((_GPT4O,), True),
    "kanana2": Splitting((_GPT4O,)),
    "minimax-m2": Splitting((_GPT4O,), is_nfc=True),
    "kimi-k2": Splitting((_KIMI,), True),
    "deepseek-llm": Splitting(_DEEPSEEK_LLM),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-v3 joyai-llm": Splitting(_DEEPSEEK_V3),
}
# By llama.cpp's names, which a GGUF file has as `tokenizer.ggml.pre`.
SPLITTINGS = {name: found for names, found in _FAMILIES.items() for name in names.split()}
