"""The drafters in plain torch, from their papers. They share no code with the engine or trainer.

Each gives the logits of every token of a draft, for a history and the draft that was made.
"""

import functools
import json

import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import linear, rms_norm, silu


class Truth:
    def __init__(self, target, folder):
        self.target = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
        self.folder, self.config = folder, json.loads((folder / "config.json").read_text())
        stored = load_file(folder / "model.safetensors")
        self.w = {k: t.float() if t.is_floating_point() else t for k, t in stored.items()}

    def states(self, history):
        return [
            h[0]
            for h in self.target(
                torch.tensor([history[:-1]]), output_hidden_states=True
            ).hidden_states
        ]

    @functools.cached_property
    def drafter(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)

    def draft_model(self, history, draft):
        return self.drafter(torch.tensor([history + draft[:-1]])).logits[0, -len(draft) :]

    def medusa(self, history, draft):
        h, rows = self.states(history)[-1][-1], []
        for head in range(len(draft)):
            x = h + silu(self.linear(f"blocks.{head}.layers.0", h))
            rows.append(self.widen(self.linear(f"lm_heads.{head}", x), self.w["token_map"]))
        return torch.stack(rows)

    def eagle(self, history, draft):
        states, rows = self.states(history)[-1], []
        for depth in range(len(draft)):
            x = self.linear("fc", torch.cat([self.embed(history[1:] + draft[:depth]), states], 1))
            states = torch.cat([states, self.block("layers.0", x, x)[-1:]])
            rows.append(self.target.lm_head(states[-1]))
        return torch.stack(rows)

    def eagle3(self, history, draft, norm_before_residual=False):
        every, rows = self.states(history), []
        count = len(every) - 1
        states = self.linear("fc", torch.cat([every[2], every[count // 2], every[count - 3]], 1))
        for depth in range(len(draft)):
            tokens = self.norm("midlayer.input_layernorm", self.embed(history[1:] + draft[:depth]))
            normed = self.norm("midlayer.hidden_norm", states)
            residual = normed if norm_before_residual else states
            states = torch.cat(
                [states, self.block("midlayer", residual, torch.cat([tokens, normed], 1))[-1:]]
            )
            logits = self.linear("lm_head", self.norm("norm", states[-1]))
            rows.append(self.widen(logits, self.w["d2t"] + torch.arange(len(logits))))
        return torch.stack(rows)

    def block(self, name, residual, x):
        size, count = self.config["head_dim"], len(x)
        q, k, v = (
            self.linear(f"{name}.self_attn.{n}_proj", x).view(count, -1, size) for n in "qkv"
        )
        angles = torch.arange(count)[:, None, None] * self.config["rope_theta"] ** (
            -torch.arange(0, size, 2) / size
        )
        q, k = (
            torch.complex(*t.chunk(2, -1)) * torch.polar(torch.ones(()), angles) for t in (q, k)
        )
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k.conj()).real / size**0.5
        weights = (scores + torch.full((count, count), -torch.inf).triu(1)).softmax(-1)
        residual = residual + self.linear(
            f"{name}.self_attn.o_proj", torch.einsum("hqk,khd->qhd", weights, v).flatten(1)
        )
        x = self.norm(f"{name}.post_attention_layernorm", residual)
        inner = silu(self.linear(f"{name}.mlp.gate_proj", x)) * self.linear(
            f"{name}.mlp.up_proj", x
        )
        return residual + self.linear(f"{name}.mlp.down_proj", inner)

    def embed(self, ids):
        return self.target.get_input_embeddings()(torch.tensor(ids))

    def linear(self, name, x):
        return linear(x, self.w[f"{name}.weight"], self.w.get(f"{name}.bias"))

    def norm(self, name, x):
        return rms_norm(x, x.shape[-1:], self.w[f"{name}.weight"], self.config["rms_norm_eps"])

    def widen(self, logits, ids):
        return torch.full((self.target.config.vocab_size,), -torch.inf).index_copy(0, ids, logits)
