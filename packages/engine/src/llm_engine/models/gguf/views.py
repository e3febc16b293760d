"""Finds each tensor of a model's original checkpoint among those of its GGUF files."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from llm_engine.models.gguf.names import LAYOUTS, Layout, Names
from llm_proto.errors import SetupError
from llm_proto.hub.gguf.header import PLAIN_TYPES, StoredTensor

Tensors = dict[str, StoredTensor]

_IN_LAYER = re.compile(r"blk\.(\d+)\.(.+)")
_IN_CONFIG = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
# The tensors that the converter may join by rows.
_JOINED = {
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}


@dataclass(frozen=True)
class View:
    """An original tensor, as the rows of stored matrices. A vector is a matrix of one column."""

    sources: Sequence[StoredTensor]  # one after another
    shape: tuple[int, ...]
    rows: Tensor | None = None  # where each of its rows is in those
    columns: Tensor | None = None
    restore: Callable[[Tensor], Tensor] | None = None  # undoes the converter's arithmetic
    stays_packed: bool = False

    @property
    def matrix(self) -> tuple[int, int]:
        return sum(source.shape[0] for source in self.sources), self.sources[0].shape[1]


class Mapper:
    """Makes the views of one model, by their original names."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._layout = LAYOUTS.get(config["model_type"]) or Layout()

    def views(self, tensors: Tensors) -> dict[str, View]:
        layout, count = self._layout, self._config["num_hidden_layers"]
        top: Tensors = {}
        layers: dict[int, Tensors] = defaultdict(dict)
        for name, tensor in tensors.items():
            if match := _IN_LAYER.fullmatch(name):
                layers[int(match[1])][match[2]] = tensor
            elif name not in _IN_CONFIG:
                top[name] = tensor
        views = dict(self._named(top, layout.top))
        for index in range(count + 1):  # only the first MTP head drafts
            for name, view in self._layer(layers[index]):
                whole = f"{layout.layers}.{index}.{name}"
                views[whole if index < count else layout.in_head(name, index)] = view
        return views

    def _layer(self, stored: Tensors) -> Iterator[tuple[str, View]]:
        keys, values = (stored.pop(f"attn_{x}_b.weight", None) for x in "kv")
        if keys and values and "attn_kv_b.weight" not in stored:
            # llama.cpp keeps each head's two matrices apart, with that of the keys transposed.
            yield "self_attn.kv_b_proj.weight", _latent_view(keys, values)
        names = self._layout.layer
        if "attn_output.weight" in stored:  # a delta net's attn_qkv is another thing
            names = {theirs: ours for theirs, ours in names.items() if "linear_attn" not in ours}
        yield from self._named(stored, names)

    def _named(self, stored: Tensors, names: Names) -> Iterator[tuple[str, View]]:
        """The views of a layer's tensors, or of those outside the layers."""
        places = {theirs: place for place, theirs in enumerate(names)}
        found: dict[str, list[tuple[int, int, str, StoredTensor]]] = defaultdict(list)
        kinds: dict[str, set[str]] = defaultdict(set)
        for joined, expert, tensor in _by_expert(stored):
            for theirs, part in self._apart(joined, tensor, names):
                key, _, end = (theirs, "", "") if theirs in names else theirs.rpartition(".")
                if key not in names or end not in ("", "weight", "bias"):
                    raise SetupError(
                        f"{part.file} has the tensor {theirs!r}, for which a "
                        f"{self._config['model_type']} model has no place."
                    )
                ours = f"{names[key]}.{end}".rstrip(".").replace("#", str(expert))
                found[ours].append((expert, places[key], theirs, part))
                kinds[_fusion(theirs)].add(_kind(part))
        for ours, parts in found.items():
            experts, _, origins, sources = zip(*sorted(parts), strict=True)
            view = _joined(sources, len(set(experts)))
            together = {kind for name in origins for kind in kinds[_fusion(name)]}
            is_packed = len(together) == 1 and "plain" not in together
            yield ours, self._restored(replace(view, stays_packed=is_packed), origins, ours)

    def _apart(
        self, name: str, tensor: StoredTensor, names: Names
    ) -> Iterator[tuple[str, StoredTensor]]:
        """Cut a tensor that the converter has joined, unless the original has it so."""
        module, _, end = name.rpartition(".")
        if module in names or module not in _JOINED:
            yield name, tensor
            return
        config, rows = self._config, tensor.shape[0]
        ends = [rows // 2]
        if module == "attn_qkv_gate":
            ends = [2 * self._delta_sizes[0] + self._delta_sizes[1]]
        elif module == "attn_qkv":
            keys = config["num_key_value_heads"] * config["head_dim"]
            ends = [rows - 2 * keys, rows - keys]
        for part, start, stop in zip(_JOINED[module], [0, *ends], [*ends, rows], strict=True):
            yield f"{part}.{end}", _rows(tensor, start, stop)

    def _restored(self, view: View, theirs: Sequence[str], ours: str) -> View:
        """The view with all undone that the converter does to such a tensor."""
        layout, config, module = self._layout, self._config, theirs[0].partition(".")[0]
        if module == "ssm_a":  # in float64, so that the model gets back the stored number
            view = replace(view, restore=lambda rates: rates.double().neg().log())
        elif module == "ssm_norm":
            view = replace(view, shape=(math.prod(view.shape),))
        elif layout.adds_one and theirs[0].endswith("norm.weight"):
            view = replace(view, restore=lambda weight: weight.float() - 1)
        elif layout.pairs_rotary and module in ("attn_q", "attn_k"):
            size = config["head_dim"]
            view = replace(view, rows=_swapped(view.matrix[0] // size, size // 2, 2, 1))
        elif config["model_type"] == "gpt2" and ".c_" in ours and len(view.shape) == 2:
            stored = view.shape
            view = replace(view, shape=stored[::-1], restore=lambda flat: flat.view(stored).T)
        elif ours.endswith("in_proj_qkvz.weight") and len(theirs) > 1:
            view = replace(view, rows=self._by_key_head)
        return self._untiled(view, module) if layout.tiles_values else view

    def _untiled(self, view: View, module: str) -> View:
        config = self._config
        heads, keys = config["linear_num_value_heads"], config["linear_num_key_heads"]
        if heads == keys:
            return view
        order = _swapped(1, heads // keys, keys, config["linear_value_head_dim"])
        if module in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
            return replace(view, rows=_swapped(1, heads // keys, keys, 1))
        if module in ("attn_qkv", "ssm_conv1d", "attn_gate"):  # their values come last
            before = 0 if module == "attn_gate" else 2 * self._delta_sizes[0]
            return replace(view, rows=torch.cat([torch.arange(before), before + order]))
        return replace(view, columns=order) if module == "ssm_out" else view

    @property
    def _delta_sizes(self) -> tuple[int, int]:
        """The widths of a delta net's keys and of its values."""
        keys, values = (
            self._config[f"linear_num_{x}_heads"] * self._config[f"linear_{x}_head_dim"]
            for x in ("key", "value")
        )
        return keys, values

    @cached_property
    def _by_key_head(self) -> Tensor:
        """Qwen3-Next has each key head's q, k, v and z together. A file has all q first."""
        keys, values = self._delta_sizes
        parts = torch.arange(2 * (keys + values)).split([keys, keys, values, values])
        return torch.cat(
            [p.view(self._config["linear_num_key_heads"], -1) for p in parts], 1
        ).ravel()


def _fusion(name: str) -> str:
    """One name for all the tensors that may run as one matrix. They stay packed only together."""
    return re.sub(r"^attn_[kv]\.", "attn_q.", name).replace("ffn_up", "ffn_gate")


def _kind(tensor: StoredTensor) -> str:
    """What the types have in common that can be in one matrix."""
    return "plain" if tensor.type in PLAIN_TYPES else "fp4" if tensor.type == "MXFP4" else "integer"


@cache
def _swapped(count: int, first: int, second: int, size: int) -> Tensor:
    """The order that turns [count, first, second, size] into [count, second, first, size]."""
    places = torch.arange(count * first * second * size).view(count, first, second, size)
    return places.transpose(1, 2).flatten()


def _rows(tensor: StoredTensor, start: int, stop: int) -> StoredTensor:
    offset = tensor.offset + tensor.nbytes // tensor.shape[0] * start
    return tensor._replace(offset=offset, shape=(stop - start, *tensor.shape[1:]))


def _by_expert(stored: Tensors) -> Iterator[tuple[str, int, StoredTensor]]:
    """Each tensor with its name, and of a stack each expert's part with its number."""
    for name, tensor in stored.items():
        if name.endswith(("_exps.weight", "_exps.bias")):
            for i in range(tensor.shape[0]):
                yield name, i, _rows(tensor, i, i + 1)._replace(shape=tensor.shape[1:])
        else:
            yield name, -1, tensor


def _as_matrix(tensor: StoredTensor) -> StoredTensor:
    shape = [size for size in tensor.shape if size > 1] or [1]
    is_vector = len(shape) == 1 and tensor.type in PLAIN_TYPES
    return tensor._replace(shape=(shape[0], 1) if is_vector else (math.prod(shape[:-1]), shape[-1]))


def _joined(tensors: Sequence[StoredTensor], experts: int) -> View:
    """The view of some tensors' rows, as a stack if they are of several `experts`."""
    view = View([_as_matrix(tensor) for tensor in tensors], ())
    rows, columns = view.matrix
    shape = (experts, rows // experts, columns) if experts > 1 else (rows, columns)
    return replace(view, shape=shape if columns > 1 else (rows,))


def _latent_view(keys: StoredTensor, values: StoredTensor) -> View:
    heads, latent, size = keys.shape
    count = math.prod(keys.shape)

    def restore(flat: Tensor) -> Tensor:
        return torch.cat([flat[:count].view(keys.shape).mT, flat[count:].view(values.shape)], 1)

    sources = [_as_matrix(keys), _as_matrix(values)]
    return View(sources, (heads * (size + values.shape[1]), latent), restore=restore)
