"""Loads the text side of the models that a gateway serves."""

from collections.abc import Sequence
from pathlib import Path

from llm_gateway.dialects.base import ServedModel
from llm_gateway.fingerprint import text_digest
from llm_gateway.settings import ModelSettings
from llm_proto.errors import SetupError
from llm_proto.hub.identity import ModelIdentity
from llm_proto.hub.model_files import ModelFiles
from llm_text import TextModel


def load_models(
    roots: Sequence[str], revision: str | None, settings: ModelSettings
) -> list[ServedModel]:
    template, models = _read_template(settings.chat_template), []
    reasoning = {"auto": "auto", "none": "none"}.get(settings.reasoning_parser, "think")
    for root, names in zip(roots, settings.names(roots), strict=True):
        files = ModelFiles(root, revision)
        text = TextModel(
            files,
            template,
            call_format=settings.tool_call_parser,
            reasoning=reasoning,
            media=settings,
            generation_config=settings.generation_config,
        )
        digest = text_digest(files, template, settings)
        models.append(ServedModel(names, root, text, ModelIdentity.of(files), text_digest=digest))
    return models


def _read_template(path: str | None) -> str | None:
    try:
        return None if path is None else Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        if path is None or "{{" not in path:  # else it is the template itself
            raise SetupError(f"Cannot read the chat template {path!r}: {error}.") from None
        return path
