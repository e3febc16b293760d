"""A conversation's cached tokens are those of a plain encode, and only what is new is tokenized."""

import random

import tokenizers
from tokenizers import AddedToken, pre_tokenizers

from llm_proto import InvalidRequest, SamplingParams
from llm_proto.hub.model_files import ModelFiles
from llm_text import Tokenizer
from llm_text.token_cache import TokenCache
from tests.models import SMOL

BITS = ["<a>", "<b>", "[c]", "<a", ">", "<", "x", "y", " ", "  ", "\n", "é"]


def caching(inner, **options):
    """An encode through a cache, and the texts that have been tokenized for it."""
    seen = []

    def encode_each(texts):
        seen.extend(texts)
        return [encoding.ids for encoding in inner.encode_batch(texts)]

    cache = TokenCache(inner.get_added_tokens_decoder().values(), encode_each, **options)
    return lambda text, scope="": cache.complete(cache.look_up(text, scope)).tolist(), seen


def tokenizer_with(*added, scheme="first"):
    vocabulary = {token: i for i, token in enumerate([*"<>[]abcxy\né▁", "▁x", "xy"])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "x"), ("x", "y")]))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    inner.add_tokens(list(added))
    return inner


def test_the_ids_are_the_same_whatever_the_added_tokens_strip_or_overlap():
    rng, cut = random.Random(0), 0
    names = ["<a>", "<b>", "[c]", "<a>x", "><", "x<a", "<a><b>", " <", "<", "y"]
    flags = ["lstrip", "rstrip", "single_word", "normalized"]
    for _ in range(300):
        added = [
            AddedToken(name, **{flag: rng.random() < 0.2 for flag in flags})
            for name in rng.sample(names, 4)
        ]
        inner = tokenizer_with(*added, scheme=rng.choice(["first", "always"]))
        encode, seen = caching(inner)
        for _ in range(20):
            text = "".join(rng.choices(BITS, k=12))
            assert encode(text) == inner.encode(text).ids, (text, added)
            cut += text not in seen
    assert cut > 1000


def test_only_new_turns_are_tokenized_unless_the_scope_differs():
    encode, seen = caching(tokenizer_with(AddedToken("<a>", normalized=False)))
    encode("x<a>xx<a>y")
    seen.clear()
    encode("x<a>xx<a>y<a>yy")
    assert seen == ["<a>yy"]
    encode("x<a>xx", "another key")
    assert seen == ["<a>yy", "x", "<a>xx"]


def test_the_least_recently_used_turns_make_room():
    encode, seen = caching(tokenizer_with(), max_bytes=10_000)
    x, y, a = (letter * 1000 for letter in "xya")
    for text in (x, y, x, a, x, y):
        encode(text)
    assert seen == [x, y, a, y]


def test_a_real_tokenizer_gives_the_same_ids_limits_and_errors_with_the_cache():
    tokenizer = Tokenizer(ModelFiles(SMOL))
    turns = [f"<|im_start|>user\n Turn {i}, 世 <|im_end|>\n" for i in range(400)]

    def outcome(text, scope, **params):
        try:
            how = False, SamplingParams(**params), 2000
            return tokenizer.encode_within(text, *how, cache_scope=scope).tolist()
        except InvalidRequest as error:
            return error.code, error.field

    for text in ("", "\ud800", *("".join(turns[:count]) for count in (50, 51, 200, 400))):
        for params in ({}, {"truncate_prompt_tokens": 99}):
            assert outcome(text, "a", **params) == outcome(text, None, **params)


def test_a_prompt_is_not_cut_at_special_tokens_that_are_read_as_text(edited):
    folder = edited("tokenizer_config.json", split_special_tokens=True)
    inner = tokenizer_with(AddedToken("<a>", normalized=False, special=True))
    inner.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer(ModelFiles(str(folder)))
    cached = tokenizer.encode_within("x<a>x", False, SamplingParams(), 99, cache_scope="")
    assert cached.tolist() == tokenizer.encode("x<a>x", False)
