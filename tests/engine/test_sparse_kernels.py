"""The kernels of sparse attention: exact ties, long contexts, and bits that no batch changes."""

import pytest
import torch

from llm_engine.backends.buffers import AttentionShape, Latent, LayerCache
from llm_engine.backends.ops.sparse import Indexing
from tests.cuda.steps import BLOCK, Sequence, batch_of
from tests.devices import ON_GPU
from tests.engine.test_kernels import fetch

FORMATS = [(torch.float32, "auto"), (torch.bfloat16, "auto"), (torch.bfloat16, "fp8")]
SHAPE = AttentionShape(20, 1, 576, 0.05, latent=512)


def as_kept(backend, values):
    is_8_bits = backend.kv_dtype == torch.uint8
    return values.to(torch.float8_e4m3fn if is_8_bits else backend.kv_dtype).view(backend.kv_dtype)


def unturned(backend, positions):
    """A table that rotates nothing, so that whole numbers stay whole."""
    return torch.tensor([1.0] * 32 + [0.0] * 32, device=backend.device).repeat(positions, 1)


def scattered(backend, put, blocks):
    """One sequence's blocks as a cache, in another order. The table has room to spare."""
    order = torch.randperm(len(blocks))
    table = torch.cat([order.argsort(), torch.full((3,), 2**30)]).int()[None]
    return LayerCache(
        SHAPE, BLOCK, put(backend, as_kept(backend, blocks[order])), put(backend, table)
    )


class Indexer:
    """One sequence of small whole numbers, whose scores every backend gets exactly."""

    def __init__(self, backend, put, keys, heads, count):
        self.backend, self.put, self.keys = backend, put, keys
        self.indexing = Indexing(count, 128, False, place=2)
        self.queries, self.weights = torch.randint(-1, 2, (64, heads, 128)), torch.randn(64, heads)
        self.weights = self.weights.round()
        own = keys.view(-1, BLOCK, 128)
        blocks = torch.full((len(own), BLOCK * SHAPE.width), torch.nan)
        self.cache = scattered(backend, put, blocks)
        own = (own.mT if backend.identity.startswith("cpu") else own).flatten(1)
        places = self.cache.block_table[0, : len(own)].long()
        self.indexing.keys_in(self.cache)[places] = as_kept(backend, own).to(backend.device)

    def choose(self, tokens, length):
        backend, positions = self.backend, torch.arange(length - tokens, length)
        parts = self.queries[positions % 64].flatten(1), self.keys[positions]
        chosen = backend.choose_positions(
            *(self.put(backend, part, backend.activation_dtype) for part in parts),
            self.put(backend, self.weights[positions % 64]),
            batch_of(backend, [Sequence(tokens, length)]),
            *(self.cache, unturned(backend, length), self.indexing),
        )
        return fetch(backend, chosen)[0].tolist()

    def scores(self, position):
        products = self.keys[: position + 1] @ self.queries[position % 64].float().T
        return (products.relu() @ self.weights[position % 64]).nan_to_num(torch.inf).tolist()

    def expected(self, position):
        scores, count = self.scores(position), self.indexing.count
        best = sorted(range(position + 1), key=lambda key: (-scores[key], key))[:count]
        return sorted(best) + [-1] * (count - len(best))


@pytest.mark.parametrize(("dtype", "kv"), FORMATS)
def test_the_highest_scores_are_chosen_and_of_equal_ones_the_earliest(backends, put, dtype, kv):
    backend, _ = backends(dtype, kv_cache_dtype=kv, threads=3)
    length, count, heads = (304, 40, 5) if backend.interpreted else (9008, 2048, 61)
    length = 163840 if ON_GPU else length
    keys = torch.randint(-1, 2, (9, 128)).float()[torch.randint(9, (length,))]
    indexer = Indexer(backend, put, keys, heads, count)
    scores, last = indexer.scores(length - 2), indexer.expected(length - 2)
    least = min(scores[key] for key in last)
    assert scores.count(least) > sum(scores[key] == least for key in last)  # some ties lose
    # Threads or programs share the context of a few tokens, and not that of many.
    for tokens, end in (1, length - 1), (2 if backend.interpreted else 7, length), (4, count + 2):
        expected = [indexer.expected(position) for position in range(end - tokens, end)]
        assert indexer.choose(tokens, end) == expected


def test_scores_of_zero_tie_whatever_their_sign_and_nan_is_chosen(backends, put):
    backend, _ = backends(torch.bfloat16)
    keys = torch.randint(-1, 2, (96, 128)).float()
    keys[70] = torch.nan
    indexer = Indexer(backend, put, keys, heads=1, count=9)
    indexer.weights[:] = -1  # no score is above 0
    (chosen,) = indexer.choose(1, 90)
    assert chosen == indexer.expected(89)
    assert (chosen[-1], {indexer.scores(89)[key] for key in chosen[:-1]}) == (70, {0})


def test_a_step_with_no_room_for_all_its_scores_takes_turns(backends, put):
    backend, _ = backends(torch.bfloat16)
    length, count = (8304, 3) if backend.interpreted else (8304, 100)  # over one turn of selecting
    indexer = Indexer(backend, put, torch.randint(-1, 2, (length, 128)).float(), 3, count)
    backend.device_memory = 2**7 * 4 * length * 5 // 2  # for the scores of two tokens
    assert indexer.choose(3, length) == [indexer.expected(length - i) for i in (3, 2, 1)]


@pytest.mark.parametrize(("dtype", "kv"), FORMATS)
def test_attention_reads_only_what_is_chosen_and_no_batch_changes_its_bits(
    backends, put, dtype, kv
):
    backend, _ = backends(dtype, kv_cache_dtype=kv)
    count, tokens = (2048, 140) if ON_GPU else (270, 3 if backend.interpreted else 9)
    length, heads = 4096, SHAPE.heads
    entries = torch.randn(length, 576).to(torch.float8_e4m3fn).float()
    readable = torch.randperm(length - tokens)[: count + 30]
    chosen = torch.stack([readable[torch.randperm(count + 30)[:count]] for _ in range(tokens)])
    chosen = chosen.sort().values.int()
    stored = torch.full_like(entries, torch.nan)
    stored[readable] = entries[readable]
    cache = scattered(backend, put, stored.view(-1, BLOCK * 576))
    latents, rests = (torch.randn(tokens, heads, n).bfloat16().float() for n in (512, 64))

    def attend(some):
        parts = latents.flatten(1), rests.flatten(1), entries[:, :512], entries[:, 512:]
        own = [put(backend, part[-some:], backend.activation_dtype) for part in parts]
        rest = batch_of(backend, [Sequence(some, length)]), cache, unturned(backend, length)
        given = Latent(*own[:2]), Latent(*own[2:]), *rest, put(backend, chosen[-some:])
        return fetch(backend, backend.sparse_latent_attention(*given))[0]

    together, seen = attend(tokens), entries[chosen]
    queries = torch.cat([latents, rests[..., ::2], rests[..., 1::2]], dim=2)
    expected = (queries @ seen.mT * SHAPE.scale).softmax(-1) @ seen[..., :512]
    tolerance = 1e-5 + 4 * torch.finfo(backend.activation_dtype).eps
    torch.testing.assert_close(
        together.float(), expected.flatten(1), atol=tolerance / 4, rtol=tolerance
    )
    assert torch.equal(attend(1), together[-1:])  # on a GPU, each segment then has its own program
