"""Text to token ids and back."""

from llm_text.choice import Candidate, ChoiceDecoder, Delta, TokenLogprob
from llm_text.model import TextModel
from llm_text.tokenizer import Tokenizer

__all__ = ["Candidate", "ChoiceDecoder", "Delta", "TextModel", "TokenLogprob", "Tokenizer"]
