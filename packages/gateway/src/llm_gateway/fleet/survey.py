"""Learns what several models are before they start, and which shared flags suit each."""

import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec

from llm_gateway.model_config import ModelConfig
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings
from llm_proto.survey import ModelSurvey
from llm_proto.tasks import TASKS

Suits = Callable[[ModelSurvey, EngineSettings], bool]


def _is_text_decoder(model: ModelSurvey) -> bool:
    return model.task == "generate" and not model.is_encoder_decoder


def _can_speculate(model: ModelSurvey, engine: EngineSettings) -> bool:
    method = engine.speculative_config and engine.speculative_config.method
    if method == "ngram":
        return TASKS[model.task].generates
    return method == "none" or _is_text_decoder(model)


# The settings that suit only some models.
_SUITS: dict[str, Suits] = {
    "max_model_len": lambda model, engine: (engine.max_model_len or 0) <= model.context_length,
    "speculative_config": _can_speculate,
    "scheduling_policy": lambda model, engine: (
        engine.scheduling_policy != "slo" or not model.needs_whole_prompt
    ),
    **dict.fromkeys(
        ["prefill_workers", "decode_workers", "max_prefill_workers", "max_decode_workers"],
        lambda model, _: _is_text_decoder(model),
    ),
}


def surveyed(configs: Sequence[ModelConfig]) -> list[ModelConfig]:
    """Give each model its survey, and the default for each shared setting that does not suit it.

    A setting that suits no model stays, so that it is refused.
    """
    surveys = ask_engine(configs)
    found = [replace(config, survey=s) for config, s in zip(configs, surveys, strict=True)]
    for name, suits in _SUITS.items():
        taking = [index for index, config in enumerate(configs) if name in config.shared]
        unsuited = [index for index in taking if not suits(surveys[index], configs[index].engine)]
        for index in unsuited if len(unsuited) < len(configs) else ():
            found[index] = found[index].skipping(name)
    return found


def ask_engine(configs: Sequence[ModelConfig]) -> list[ModelSurvey]:
    """Have a process of the engine read the models' configs, since that takes torch."""
    asked = [(config.root, config.without("max_model_len").engine) for config in configs]
    command = [sys.executable, "-P", "-m", "llm_engine.worker.survey"]
    done = subprocess.run(command, input=msgspec.json.encode(asked) + b"\n", capture_output=True)
    lines = [each for each in done.stdout.splitlines() if each.startswith((b'{"task', b'{"error'))]
    last_words = b"".join(done.stderr.splitlines()[-1:]).decode(errors="replace")
    surveys = []
    for index, config in enumerate(configs):
        with config.named_in_errors():
            if index >= len(lines):
                raise SetupError(f"Reading it ended with status {done.returncode}. {last_words}")
            if error := json.loads(lines[index]).get("error"):
                raise SetupError(error)
        surveys.append(msgspec.json.decode(lines[index], type=ModelSurvey))
    return surveys
