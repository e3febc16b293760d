"""Has a model write the text that it is calibrated on."""

import structlog
import torch
from torch import Tensor

from llm_engine.models.base import Model
from llm_engine.models.calibration.batches import batch_for, move_to

log = structlog.get_logger()

SEQUENCES_AT_ONCE = 8  # few, since the caches and states of all their layers must be kept


def write_text(model: Model, sequences: int, length: int, first_token: object) -> Tensor:
    """Sample sequences with a fixed seed, and return the first layer's inputs for their tokens.

    Half begin with `first_token`, if that is a token, and the others with a random one.
    `sequences` is a multiple of `SEQUENCES_AT_ONCE`.
    """
    backend, size, vocabulary = model.head.backend, model.head.inputs, model.head.outputs
    text, embedded = torch.empty(sequences, length, size), torch.empty(SEQUENCES_AT_ONCE, size)
    batch = batch_for(backend, model, len(embedded), length, 1, taps=(0,), features=embedded)
    step = backend.capture(lambda batch: (model.head(model.forward(batch)),), batch)
    generator = torch.Generator().manual_seed(0)
    for number, part in enumerate(parts := text.split(len(embedded)), 1):
        log.info("writing text for calibration", part=number, of=len(parts))
        tokens = torch.randint(vocabulary, (len(part),), generator=generator)
        if isinstance(first_token, int) and 0 <= first_token < vocabulary:
            tokens[::2] = first_token
        for position in range(length):
            batch.token_ids.copy_(tokens)
            move_to(batch, position)
            (logits,) = step(len(part), len(part))
            backend.synchronize()
            part[:, position] = embedded
            tokens = _sample(logits, generator)
    return text.flatten(0, 1)


def _sample(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a token for each row, with one random number. `multinomial` takes one for each logit."""
    mass = logits.softmax(dim=1).cumsum(dim=1)
    if not mass[:, -1].isfinite().all():
        raise FloatingPointError("The model's scores are not finite.")
    draws = torch.rand(len(mass), 1, generator=generator) * mass[:, -1:]
    return torch.searchsorted(mass, draws)[:, 0]
