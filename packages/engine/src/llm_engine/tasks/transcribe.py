"""The task `transcribe`: generation under Whisper's rules for suppressed tokens and timestamps."""

from functools import partial
from typing import Annotated

import msgspec
import numpy as np
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.ops.speech import SpeechRules, speech_rules
from llm_engine.decoding.verifier import DraftVerifier
from llm_engine.models.base import Model
from llm_engine.models.loading import ModelLoader
from llm_engine.tasks.base import TaskSpec
from llm_engine.tasks.generate import SamplingOutput
from llm_proto.errors import SetupError
from llm_proto.sampling import INT32_MAX, Count, TokenId
from llm_proto.speech import WINDOW_TOKENS


class SpeechDecoding(msgspec.Struct, kw_only=True):
    """The keys of generation_config.json that the rules read. Old checkpoints have fewer."""

    eos_token_id: TokenId | Annotated[list[TokenId], msgspec.Meta(min_length=1)]
    no_timestamps_token_id: TokenId
    suppress_tokens: list[TokenId] | None = None
    begin_suppress_tokens: list[TokenId] | None = None
    max_initial_timestamp_index: Count | None = None


def create_spec(loader: ModelLoader) -> TaskSpec:
    files, vocab = loader.files, loader.config.vocab_size
    usual = {"no_timestamps_token_id": vocab - WINDOW_TOKENS - 2}  # a timestamp for each end
    given = files.read_json("config.json") | files.read_json("generation_config.json")
    try:
        decoding = msgspec.convert(usual | given, SpeechDecoding)
    except msgspec.ValidationError as error:
        raise SetupError(f"This generation_config.json is not supported: {error}.") from None
    end, mark = int(np.min(decoding.eos_token_id)), decoding.no_timestamps_token_id
    if not end + 1 < mark < vocab - 1:
        raise SetupError(
            f"This generation_config.json is not supported: no_timestamps_token_id ({mark}) must "
            f"lie between eos_token_id ({end}) and the end of the vocabulary ({vocab})."
        )
    return TaskSpec(partial(TranscriptOutput, decoding, end))


class TranscriptOutput(SamplingOutput):
    """Samples from the tokens that the rules allow, whose logprobs are those among these.

    The rules read only a sequence's tokens, on the device. So the loop runs ahead, drafts are
    verified under them, and a handoff has nothing to rebuild.
    """

    def __init__(
        self, decoding: SpeechDecoding, end: int, model: Model, verifier: DraftVerifier
    ) -> None:
        super().__init__(model, verifier)
        vocab, mark = model.head.outputs, decoding.no_timestamps_token_id
        earliest = np.isin(np.arange(vocab), decoding.begin_suppress_tokens or []).astype(np.int32)
        earliest[np.isin(np.arange(vocab), decoding.suppress_tokens or [])] = INT32_MAX
        index = decoding.max_initial_timestamp_index
        latest = vocab - 1 if index is None else min(mark + 1 + index, vocab - 1)
        self._rules = SpeechRules(self.backend.upload(earliest), end, mark - 1, mark, latest)
        self._apply_rules = speech_rules.bind(self.backend)

    def project(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        hidden, logits = super().project(hidden, batch)
        self._apply_rules(logits, batch.slots, batch.ends, self.state, self._rules)
        return hidden, logits
