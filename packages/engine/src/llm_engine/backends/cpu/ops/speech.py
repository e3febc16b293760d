"""Launches the C++ kernel of Whisper's rules of decoding."""

from torch import Tensor

from llm_engine.backends.buffers import SlotState
from llm_engine.backends.cpu.backend import CpuBackend
from llm_engine.backends.ops import speech as ops


@ops.speech_rules.register("cpu")
def speech_rules(
    backend: CpuBackend,
    logits: Tensor,
    slots: Tensor,
    ends: Tensor,
    state: SlotState,
    rules: ops.SpeechRules,
) -> None:
    backend.launcher.launch(
        "speech_rules", slots, state, rules, logits=logits, slots=slots, ends=ends
    )
