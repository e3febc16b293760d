"""Medusa: heads that each guess one later token from the target's final hidden state."""

from itertools import count, takewhile

from torch import Tensor

from llm_engine.backends.contract import Backend
from llm_engine.backends.parameters import Activation
from llm_engine.layers.basic import Linear
from llm_engine.models.base import Model
from llm_engine.models.head_checkpoint import HeadCheckpoint
from llm_engine.models.weights import Weights
from llm_proto.errors import SetupError

# A residual layer's name: in the original format, and in vLLM's.
_LAYERS = ("{head}.{layer}.linear", "blocks.{head}.layers.{layer}")


def is_medusa(checkpoint: HeadCheckpoint) -> bool:
    return any(f"{form.format(head=0, layer=0)}.weight" in checkpoint for form in _LAYERS)


class Medusa:
    """Loaded Medusa heads. Sizes come from the tensors, since published configs often disagree."""

    def __init__(
        self, checkpoint: HeadCheckpoint, backend: Backend, target: Model, most: int
    ) -> None:
        if not is_medusa(checkpoint):
            raise SetupError(f"{checkpoint.name!r} has no Medusa heads.")
        self._backend, self._checkpoint = backend, checkpoint
        weights = Weights(checkpoint, backend)
        size, vocab = target.head.inputs, target.head.outputs
        self._columns = self._token_ids = None
        if "token_map" in checkpoint:
            self._token_ids = checkpoint.read("token_map", checkpoint.shape("token_map")[:1])
            self._columns = checkpoint.columns(self._token_ids, vocab).to(backend.device)
        self.heads: list[tuple[list[Linear], Linear]] = []
        shared, unneeded = None, []
        for head, names in enumerate(takewhile(bool, map(self._layer_names, count()))):
            own = [f"{head}.{len(names)}.weight", f"lm_heads.{head}.weight"]
            if head >= most:
                unneeded += [*own, *(f"{n}.{part}" for n in names for part in ("weight", "bias"))]
                continue
            layers = [
                weights.linear(size, {n: size}, Activation.SILU, bias=f"{n}.bias" in checkpoint)
                for n in names
            ]
            # A head with no output layer of its own shares the one before, or the target's.
            choices = own if shared else [*own, "lm_head.weight"]
            if name := next(filter(checkpoint.__contains__, choices), None):
                shared = self._output(name, size, vocab)
            self.heads.append((layers, shared or target.head))
        if shared is None:
            self._columns = None
        self.digest = checkpoint.finish(*unneeded)

    def logits(self, head: int, hidden: Tensor) -> Tensor:
        """The logits of the token that comes `head + 1` places after the target's choice."""
        backend, (layers, output) = self._backend, self.heads[head]
        residual = backend.join([hidden], is_residual=True)
        for layer in layers:
            backend.add(residual, layer(hidden))
            hidden = backend.join([residual])
        logits = output(hidden)
        return logits if self._columns is None else backend.drafting.spread(logits, self._columns)

    def _layer_names(self, head: int) -> list[str]:
        for form in _LAYERS:
            names = (form.format(head=head, layer=layer) for layer in count())
            if found := list(takewhile(lambda name: f"{name}.weight" in self._checkpoint, names)):
                return found
        return []

    def _output(self, name: str, size: int, vocab: int) -> Linear:
        ids, is_whole = self._token_ids, self._checkpoint.shape(name)[:1] == (vocab,)
        weight = self._checkpoint.read(name, (vocab if ids is None or is_whole else len(ids), size))
        return Linear(self._backend, weight[ids.long()] if ids is not None and is_whole else weight)
