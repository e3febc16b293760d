"""Whisper's special tokens, and the prompts that are made of them."""

from collections.abc import Sequence

from llm_proto.errors import InvalidRequest, SetupError
from llm_proto.hub.model_files import ModelFiles
from llm_text.speech.languages import LANGUAGE_NAMES, language_code
from llm_text.tokenizer import Tokenizer

ENGLISH = "en"
_MULTILINGUAL_TOKENS = 51865  # the English models have one fewer


class SpeechVocabulary:
    """The tokens that tell Whisper the language and the task. Text has the ids below `end`."""

    def __init__(self, files: ModelFiles, tokenizer: Tokenizer) -> None:
        def token(name: str) -> int:
            if (found := tokenizer.token_id(f"<|{name}|>")) is None:
                raise SetupError(f"The tokenizer of {files.name!r} lacks Whisper's <|{name}|>.")
            return found

        self.tokenizer = tokenizer
        self.end, self._start = token("endoftext"), token("startoftranscript")
        self._previous, self._no_timestamps = token("startofprev"), token("notimestamps")
        self._transcribe, self._translate = token("transcribe"), token("translate")
        self.first_timestamp = self._no_timestamps + 1
        # Its logprobs are those of the languages, and of there being no speech.
        self.probe = [self._start, self._no_timestamps - 1]
        has_file = (files.folder / "generation_config.json").is_file()
        saved = files.read_json("generation_config.json") if has_file else {}
        is_large = files.text_config.get("vocab_size", 0) >= _MULTILINGUAL_TOKENS
        self._is_multilingual = bool(saved.get("is_multilingual", is_large))
        ids = {code: tokenizer.token_id(f"<|{code}|>") for code in LANGUAGE_NAMES}
        self._ids = {code: found for code, found in ids.items() if found is not None}
        self._codes = {found: code for code, found in self._ids.items()}
        # A model that was tuned for one language names it.
        forced = [self._codes.get(pair[1]) for pair in saved.get("forced_decoder_ids") or ()]
        named = [language_code(str(saved.get("language"))), *forced]
        self._default = next((code for code in named if code in self._ids), None)

    def language(self, given: str | None, translates: bool) -> str | None:
        """Check a request's language. Returns its code, or None if it must be detected."""
        code = language_code(given or "")
        if not self._is_multilingual:
            if translates:
                raise InvalidRequest("model: it knows only English, and cannot translate.", "model")
            if code not in ("", "auto", ENGLISH):
                raise InvalidRequest("language: this model knows only English, en.", "language")
            return ENGLISH
        if code in ("", "auto"):
            return None if code else self._default
        if code not in self._ids:
            raise InvalidRequest(
                f"language: this model does not know {code[:40]!r}. Leave it out to have it "
                f"detected, or use one of {', '.join(self._ids)}.",
                "language",
            )
        return code

    def likeliest_language(self, top_ids: Sequence[int]) -> str:
        return next((self._codes[token] for token in top_ids if token in self._codes), ENGLISH)

    def context(self, prompt: str, max_model_len: int) -> list[int]:
        """The last tokens of a request's prompt: half of the context at most, as in training."""
        if not (text := prompt.strip()):
            return []
        tokens = [token for token in self.tokenizer.encode(f" {text}", False) if token < self.end]
        return [self._previous, *tokens[-max(max_model_len // 2 - 1, 1) :]]

    def task(self, language: str, translates: bool, timestamps: bool) -> list[int]:
        """The tokens that follow the context."""
        tokens = [self._start]
        if self._is_multilingual:
            tokens += self._ids[language], self._translate if translates else self._transcribe
        return tokens if timestamps else [*tokens, self._no_timestamps]

    def text(self, tokens: Sequence[int]) -> str:
        data = b"".join(self.tokenizer.token_bytes(token) for token in tokens if token < self.end)
        return data.decode(errors="ignore")
