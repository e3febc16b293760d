"""The heads as torch modules: their losses, and their tensors under the published names."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from llm_engine.heads.teacher import Teacher, TeacherBatch
from llm_engine.layers.rotary import Rope, rotary_table

_EPS, _THETA, _HEAD_SIZE = 1e-5, 10000.0, 64
_UNROLLED = 2  # an EAGLE also learns to go on from its own hidden state


class Student(nn.Module, ABC):
    """A draft head in training, which is distilled from its `Teacher`."""

    def __init__(self, teacher: Teacher) -> None:
        super().__init__()
        self.teacher = teacher
        self.vocab, self.size = teacher.embedding.shape

    @abstractmethod
    def loss(self, batch: TeacherBatch) -> Tensor: ...

    @abstractmethod
    def published(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The head as it is saved: its config.json, and its tensors."""

    def target_probs(self, hidden: Tensor) -> Tensor:
        """The target's probabilities, among the draft vocabulary."""
        return functional.linear(hidden, self.teacher.head).float().softmax(-1)

    def output_layer(self) -> nn.Linear:
        """A layer over the draft vocabulary, which starts as the target's head."""
        layer = nn.Linear(self.size, len(self.teacher.head), bias=False)
        layer.weight.data.copy_(self.teacher.head)
        return layer


class MedusaStudent(Student):
    """Medusa heads in training: a residual layer and an output layer for each later token."""

    def __init__(self, teacher: Teacher, heads: int) -> None:
        super().__init__(teacher)
        self.layers = nn.ModuleList(nn.Linear(self.size, self.size) for _ in range(heads))
        self.lm_heads = nn.ModuleList(self.output_layer() for _ in range(heads))

    def loss(self, batch: TeacherBatch) -> Tensor:
        target_probs, total = (
            self.target_probs(batch.hidden),
            torch.zeros((), device=batch.hidden.device),
        )
        for ahead, (layer, head) in enumerate(zip(self.layers, self.lm_heads, strict=True), 1):
            counts = batch.is_answer[:, ahead:] & batch.is_answer[:, :-ahead]
            x = batch.hidden[:, :-ahead][counts]
            total = total + _divergence(
                head(x + functional.silu(layer(x))), target_probs[:, ahead:][counts]
            )
        return total / len(self.layers)

    def published(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The heads in vLLM's format, which unlike the original can leave tokens out."""
        tensors = {
            "token_map": self.teacher.token_ids,
            **self.lm_heads.state_dict(prefix="lm_heads."),
        }
        for head, layer in enumerate(self.layers):
            tensors |= layer.state_dict(prefix=f"blocks.{head}.layers.0.")
        config = {
            "architectures": ["MedusaModel"],
            "model_type": "medusa",
            "hidden_size": self.size,
            "vocab_size": self.vocab,
            "truncated_vocab_size": len(self.teacher.token_ids),
            "num_heads": len(self.layers),
            "num_hidden_layers": 1,
            "medusa_fc_bias": True,
        }
        return config, tensors


class _Block(nn.Module):
    """A Llama block, less the norm before its attention."""

    def __init__(self, size: int, inputs: int) -> None:
        super().__init__()
        self.heads, self.inner = max(size // _HEAD_SIZE, 1), 8 * size // 3 // 16 * 16
        self.kv_heads = next(
            n for n in range(-(-self.heads // 4), self.heads + 1) if self.heads % n == 0
        )
        wide, narrow = self.heads * _HEAD_SIZE, self.kv_heads * _HEAD_SIZE
        self.self_attn = _projections(
            q=(inputs, wide), k=(inputs, narrow), v=(inputs, narrow), o=(wide, size)
        )
        self.post_attention_layernorm = nn.RMSNorm(size, _EPS)
        self.mlp = _projections(
            gate=(size, self.inner), up=(size, self.inner), down=(self.inner, size)
        )

    def forward(self, residual: Tensor, x: Tensor, earlier: list[tuple[Tensor, Tensor]]) -> Tensor:
        """Run one unrolled step. `earlier` has the keys and values so far, and gets this step's."""
        attention, mlp, length = self.self_attn, self.mlp, x.shape[1]
        q, k, v = (
            attention[f"{n}_proj"](x).unflatten(2, (-1, _HEAD_SIZE)).transpose(1, 2) for n in "qkv"
        )
        angles = rotary_table(Rope(rope_theta=_THETA), _HEAD_SIZE, length).to(q)
        earlier.append((_rotate(k, angles), v))
        # As in drafting: the first step's keys up to where the draft began, and then its own.
        back = torch.arange(length, device=x.device)
        back, step = back[:, None] - back, len(earlier) - 1
        seen = torch.cat([back >= step, *(back == step - i for i in range(1, step + 1))], dim=1)
        keys, values = (torch.cat(parts, dim=2) for parts in zip(*earlier, strict=True))
        mixed = functional.scaled_dot_product_attention(
            _rotate(q, angles), keys, values, seen, enable_gqa=True
        )
        residual = residual.float() + attention["o_proj"](mixed.transpose(1, 2).flatten(2))
        x = self.post_attention_layernorm(residual)
        out: Tensor = residual + mlp["down_proj"](
            functional.silu(mlp["gate_proj"](x)) * mlp["up_proj"](x)
        )
        return out


class EagleStudent(Student):
    """An EAGLE head in training.

    Its `fc` learns on inputs of equal size, and takes in their scales when it is saved.
    """

    def __init__(self, teacher: Teacher) -> None:
        super().__init__(teacher)
        tokens = teacher.embedding[teacher.token_ids].square().mean().sqrt().expand(self.size)
        self.rms = torch.cat([tokens, teacher.column_rms("hidden")])
        self.fc = nn.Linear(2 * self.size, self.size, bias=False)
        self.layers = nn.ModuleList([_Block(self.size, self.size)])

    def loss(self, batch: TeacherBatch) -> Tensor:
        def step(hidden: Tensor, tokens: Tensor, earlier: list[tuple[Tensor, Tensor]]) -> Tensor:
            x = self.fc(torch.cat([tokens, hidden], dim=2) / self.rms)
            out: Tensor = self.layers[0](x, x, earlier)
            return out

        counts, total = batch.is_answer[:, 1:], torch.zeros((), device=batch.hidden.device)
        truth = batch.hidden[:, 1:][counts].float()
        target_probs = self.target_probs(truth)
        for hidden in _unroll(
            step, batch.hidden[:, :-1], self.teacher.embedding[batch.tokens[:, 1:]]
        ):
            # It will use the target's whole head, so it must stay near the target's states.
            total = total + functional.smooth_l1_loss(hidden[counts], truth)
            total = total + _divergence(
                functional.linear(hidden[counts], self.teacher.head), target_probs
            )
        return total / _UNROLLED

    def published(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors = self.state_dict() | {"fc.weight": self.fc.weight / self.rms}
        config = _llama_config(self, self.layers[0]) | {"bias": False}
        return config, tensors | {"embed_tokens.weight": self.teacher.embedding}


class Eagle3Student(Student):
    """An EAGLE-3 head in training, on three of the target's layers."""

    def __init__(self, teacher: Teacher) -> None:
        super().__init__(teacher)
        self.rms = teacher.column_rms("features")
        self.fc = nn.Linear(len(self.rms), self.size, bias=False)
        self.midlayer = _Block(self.size, 2 * self.size)
        self.norms = nn.ModuleDict(
            {n: nn.RMSNorm(self.size, _EPS) for n in ("input_layernorm", "hidden_norm")}
        )
        self.norm, self.lm_head = nn.RMSNorm(self.size, _EPS), self.output_layer()

    def loss(self, batch: TeacherBatch) -> Tensor:
        def step(hidden: Tensor, tokens: Tensor, earlier: list[tuple[Tensor, Tensor]]) -> Tensor:
            x = torch.cat([tokens, self.norms["hidden_norm"](hidden.float())], dim=2)
            out: Tensor = self.midlayer(hidden, x, earlier)
            return out

        counts, fused = batch.is_answer[:, 1:], self.fc(batch.features[:, :-1] / self.rms)
        tokens = self.norms["input_layernorm"](self.teacher.embedding[batch.tokens[:, 1:]])
        target_probs = self.target_probs(batch.hidden[:, 1:][counts])
        logits = (
            self.lm_head(self.norm(hidden[counts])) for hidden in _unroll(step, fused, tokens)
        )
        return torch.stack([_divergence(each, target_probs) for each in logits]).mean()

    def published(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        ids = self.teacher.token_ids.cpu()
        tensors = {name.replace("norms.", "midlayer."): t for name, t in self.state_dict().items()}
        tensors["fc.weight"] = self.fc.weight / self.rms
        tensors["d2t"] = ids - torch.arange(len(ids))
        tensors["t2d"] = torch.zeros(self.vocab, dtype=torch.bool).index_fill(0, ids, True)
        return _llama_config(self, self.midlayer) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "draft_vocab_size": len(ids),
            "eagle_aux_hidden_state_layer_ids": self.teacher.taps,
        }, tensors


def _unroll(step: Any, hidden: Tensor, tokens: Tensor) -> list[Tensor]:
    """Run `step` several times. After the first, a position starts from the result before it."""
    earlier: list[tuple[Tensor, Tensor]] = []
    results = [step(hidden, tokens, earlier)]
    while len(results) < _UNROLLED:
        results.append(step(functional.pad(results[-1][:, :-1], (0, 0, 1, 0)), tokens, earlier))
    return results


def _divergence(logits: Tensor, target_probs: Tensor) -> Tensor:
    return functional.cross_entropy(logits, target_probs, reduction="sum") / max(len(logits), 1)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    (cos, sin), (a, b) = angles.chunk(2, dim=-1), x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def _projections(**shapes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict(
        {f"{name}_proj": nn.Linear(*shape, bias=False) for name, shape in shapes.items()}
    )


def _llama_config(student: Student, block: Any) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": student.vocab,
        "hidden_size": student.size,
        "intermediate_size": block.inner,
        "num_hidden_layers": 1,
        "num_attention_heads": block.heads,
        "num_key_value_heads": block.kv_heads,
        "head_dim": _HEAD_SIZE,
        "hidden_act": "silu",
        "max_position_embeddings": student.teacher.config.max_position_embeddings,
        "rms_norm_eps": _EPS,
        "rope_theta": _THETA,
        "tie_word_embeddings": False,
    }
