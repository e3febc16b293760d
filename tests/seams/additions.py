"""Layers, a modality and a task that the engine does not know, written as a plugin would."""

from dataclasses import dataclass, replace

import numpy as np

from llm_engine.backends.buffers import AttentionShape
from llm_engine.backends.parameters import Activation
from llm_engine.layers.attention_cache import AttentionCache
from llm_engine.layers.basic import parameters_of
from llm_engine.layers.mixer import Cache, Mixer
from llm_engine.layers.mlp import Mlp
from llm_engine.models.llama import Llama, LlamaConfig
from llm_engine.models.media_encoder import MediaEncoder
from llm_engine.models.pooling import Pooling
from llm_engine.scheduling.cache.group_managers import FullAttentionManager
from llm_engine.scheduling.cache.specs import CacheSpec
from llm_engine.tasks.base import TaskSpec
from llm_engine.tasks.embed import PoolingOutput
from llm_proto.errors import InvalidRequest


class LayersConfig(LlamaConfig, kw_only=True):
    kv_heads: list[int]  # of each layer
    windows: list[int | None]


class UnevenKV(Llama):
    """Its layers keep KV of different sizes."""

    config_type = LayersConfig

    def mixer(self, block, index):
        config, kv_heads = self.config, self.config.kv_heads[index]
        heads, size = config.num_attention_heads, config.head_size
        shape = AttentionShape(heads, kv_heads, size, size**-0.5, config.windows[index])
        modules = self.qkv_modules(heads * size, kv_heads * size)
        attention = (block / "self_attn").attention(
            index,
            shape,
            config.hidden_size,
            modules,
            {"o_proj": config.hidden_size},
            biases=(False, False),
        )
        return replace(attention, rotary=self.rotary)


@dataclass(frozen=True)
class OwnValue(Mixer):
    """What attention with a window of one token computes, with no cache."""

    projections: Mlp
    caches = ()

    @property
    def parameters(self):
        return parameters_of(self.projections.up, self.projections.down)

    def __call__(self, x, batch):
        return self.projections(x, batch)


class Hybrid(UnevenKV):
    """Some of its mixers are not attention."""

    def mixer(self, block, index):
        if self.config.windows[index] != 1:
            return super().mixer(block, index)
        inner = {"v_proj": self.config.num_attention_heads * self.config.head_size}
        mlp = (block / "self_attn").mlp(self.config.hidden_size, inner, "o_proj", Activation.NONE)
        return OwnValue(block.backend, index, mlp)


class Frames(MediaEncoder):
    """Its data is the embeddings themselves."""

    def __init__(self, backend, size):
        self.backend, self.size, self.calls = backend, size, 0

    def __call__(self, data):
        self.calls += 1
        return self.backend.upload(data)

    def check(self, item):
        if item.data.dtype != np.float32 or item.data.shape != (item.tokens, self.size):
            raise InvalidRequest("prompt: it needs a frame for each token.", "prompt")

    def warm_up_inputs(self, most_tokens):
        return [np.zeros((most_tokens, self.size), np.float32)]


class Listener(Llama):
    """It takes a modality that is not images."""

    def __init__(self, config, weights, max_model_len):
        super().__init__(config, weights, max_model_len)
        self.frames = Frames(weights.backend, config.hidden_size)

    @property
    def encoders(self):
        return {"audio": self.frames}


class Classifier(Llama):
    """It has a head of its own, in place of the vocabulary's."""

    task = "classify"

    def __init__(self, config, weights, max_model_len):
        super().__init__(config, weights, max_model_len)
        self.score = weights.linear(config.hidden_size, {"lm_head": config.vocab_size})


def create_spec(loader):
    """The task `classify`, whose result is the scores of the last token."""

    def output(model, verifier):
        return Classes(Pooling("lasttoken", normalizes=False), model, verifier)

    return TaskSpec(output)


class Classes(PoolingOutput):
    def project(self, hidden, batch):
        return (self.model.score(hidden),)


@dataclass(frozen=True)
class OwnSpec(CacheSpec):
    """A spec of its own, whose sequences can resume only after an even number of blocks."""

    token_bytes: int

    def bytes_for(self, tokens):
        return self.token_bytes * tokens

    def block_bytes(self, block_size):
        return self.token_bytes * block_size

    def blocks_for(self, tokens, block_size):
        return -(-tokens // block_size)

    def manager(self, pool, group, block_size):
        return EvenHits(pool, group, block_size)


class EvenHits(FullAttentionManager):
    def hit_lengths(self, hashes):
        return np.arange(len(super().hit_lengths(hashes))) % 2 == 0


@dataclass
class OwnCache(Cache):
    inner: AttentionCache

    @property
    def spec(self):
        return OwnSpec(self.inner.spec.token_bytes)

    def allocate(self, blocks, block_size):
        return self.inner.allocate(blocks, block_size)

    def view(self, blocks, block_table, block_size):
        return self.inner.view(blocks, block_table, block_size)


class Checkpointed(Llama):
    @property
    def caches(self):
        first, *rest = super().caches
        return [OwnCache(first), *rest]
