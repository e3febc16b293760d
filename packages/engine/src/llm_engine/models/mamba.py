"""Mamba and Mamba-2: stacks of one mixer each, with no attention and no MLP."""

from abc import abstractmethod
from typing import ClassVar, Literal

from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.layers.basic import AddNorm
from llm_engine.layers.decoder import Block
from llm_engine.models.base import KernelSize, Model, ModelConfig, Size
from llm_engine.models.state_space import Mamba2Shape, MambaShape, StepLimit
from llm_engine.models.weights import Weights

# A config states no context length, and nothing in the model grows with it.
_LONGEST, _USUAL = 2**20, 2**15


class BackboneConfig(ModelConfig, kw_only=True):
    """The config keys that the families of Mamba's layout share."""

    hidden_size: Size
    layer_norm_epsilon: float = 1e-5
    conv_kernel: KernelSize = 4
    use_bias: bool = False
    use_conv_bias: bool = True
    tie_word_embeddings: bool | None = False

    @property
    def layers(self) -> int:
        raise NotImplementedError

    def norm(self, weights: Weights, name: str) -> AddNorm:
        return weights.add_norm(name, self.hidden_size, self.layer_norm_epsilon)


class Backbone(Model):
    """A decoder whose tensors are named as Mamba's: each layer has a `norm` and a `mixer`."""

    is_parallel = True
    has_exact_head: ClassVar[bool] = False

    def __init__(self, config: BackboneConfig, weights: Weights, max_model_len: int) -> None:
        self.config = config
        body = weights.find("norm_f.weight", "backbone", "model", "")
        stored = body.find("weight", "embeddings", "embedding")
        table, head = body.tables(stored, weights / "lm_head", config.tie_word_embeddings)
        sizes = config.vocab_size, config.hidden_size
        self.embedding, self.head = body.vocabulary(
            table, None if config.embeds else head, *sizes, is_exact=self.has_exact_head
        )
        self.decoder = body.decoder(
            config.layers,
            lambda i: self.block(body / f"layers.{i}", i),
            lambda: config.norm(body, "norm_f"),
        )

    @abstractmethod
    def block(self, weights: Weights, index: int) -> Block: ...

    def forward(self, batch: Batch) -> Tensor:
        return self.decoder(self.embedding.lookup(batch.token_ids), None, batch)


class _MixersConfig(BackboneConfig, kw_only=True):
    num_hidden_layers: Size
    expand: Size = 2
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm: bool = True

    def __post_init__(self) -> None:
        if not self.rms_norm:
            raise ValueError("rms_norm cannot be false")
        _ = self.mamba  # which checks its sizes

    @property
    def layers(self) -> int:
        return self.num_hidden_layers

    @property
    def context_length(self) -> int:
        return _LONGEST

    @property
    def usual_length(self) -> int:
        return _USUAL

    @property
    def mamba(self) -> MambaShape | Mamba2Shape:
        raise NotImplementedError


class MambaConfig(_MixersConfig, kw_only=True):
    """The keys of a Mamba config.json."""

    state_size: Size = 16
    intermediate_size: Size | None = None  # it wins over `expand`
    time_step_rank: Size | Literal["auto"] = "auto"
    tie_word_embeddings: bool | None = True

    @property
    def mamba(self) -> MambaShape:
        return MambaShape(
            hidden=self.hidden_size,
            channels=self.intermediate_size or self.expand * self.hidden_size,
            state_size=self.state_size,
            step_rank=self.time_step_rank,
            kernel=self.conv_kernel,
            bias=self.use_bias,
            conv_bias=self.use_conv_bias,
        )


class Mamba2Config(_MixersConfig, kw_only=True):
    """The keys of a Mamba-2 config.json.

    Codestral's says `norm_before_gate`, but no code reads that: the gate always comes first.
    """

    state_size: Size = 128
    num_heads: Size = 128
    head_dim: Size = 64
    n_groups: Size = 8
    time_step_limit: StepLimit = None

    @property
    def mamba(self) -> Mamba2Shape:
        return Mamba2Shape(
            hidden=self.hidden_size,
            heads=self.num_heads,
            head_size=self.head_dim,
            groups=self.n_groups,
            state_size=self.state_size,
            kernel=self.conv_kernel,
            bias=self.use_bias,
            conv_bias=self.use_conv_bias,
            eps=self.layer_norm_epsilon,
            step_limit=self.time_step_limit,
        )


class Mamba(Backbone):
    """A stack of Mamba mixers."""

    config_type: ClassVar[type[_MixersConfig]] = MambaConfig
    config: _MixersConfig
    has_exact_head = True  # as in GPT-2, its logits share a large offset

    def block(self, weights: Weights, index: int) -> Block:
        return Block(self.config.norm(weights, "norm"), self.config.mamba.build(weights / "mixer"))


class Mamba2(Mamba):
    """A stack of Mamba-2 mixers."""

    config_type = Mamba2Config
