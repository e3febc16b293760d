"""Turns one request's tokens back into text and events. It does no I/O."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm_proto.request import Request
from llm_proto.step import Finish, Logprobs, Token
from llm_text.replies.parser import CallDelta, ReplyParser
from llm_text.stops import StopMatcher
from llm_text.tokenizer import Tokenizer

LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks

FinishReason = Literal["stop", "length", "tool_calls", "error"]


class Candidate(NamedTuple):
    token_id: int
    data: bytes
    logprob: float
    rank: int

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


class TokenLogprob(NamedTuple):
    chosen: Candidate
    top: list[Candidate]  # likeliest first

    @property
    def candidates(self) -> list[Candidate]:
        """The likeliest tokens, and then the chosen one if it is not among them."""
        listed = any(other.token_id == self.chosen.token_id for other in self.top)
        return self.top if listed else [*self.top, self.chosen]


@dataclass(slots=True)
class Delta:
    """What is new in one choice. A whole reply is its deltas, merged."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] | None = None  # for each prompt token but the first
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string or stop id; None for EOS
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()
    embedding: NDArray[np.float32] | None = None

    def merge(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        for call in later.calls:
            if call.name is None:
                self.calls[call.index].arguments += call.arguments
            else:
                self.calls = [*self.calls, replace(call)]
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        if later.prompt_logprobs is not None:
            self.prompt_logprobs = later.prompt_logprobs
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason
        self.embedding = later.embedding


class ChoiceDecoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        request: Request,
        index: int,
        hidden_ids: frozenset[int],
        parser: ReplyParser | None,
    ) -> None:
        params = request.params
        self.request = request
        self.index = index
        self.output_tokens = 0  # up to the stop
        self.reasoning_tokens = 0
        self.cached_tokens = 0
        self.finished = False
        self._tokenizer = tokenizer
        self._hidden_ids = hidden_ids
        self._parser = parser
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        stops = [params.stop] if isinstance(params.stop, str) else params.stop or []
        self._stops = StopMatcher(stops, params.include_stop_str_in_output)

    def feed(self, token: Token) -> Delta:
        """Once `finished`, feed no more; and unless `token.finish` is set, abort the request."""
        if token.finish == Finish.ERROR:
            self.finished = True
            return Delta(self.index, finish_reason="error")
        if token.step.embeddings is not None:
            self.finished, self.cached_tokens = True, token.cached_tokens
            return Delta(
                self.index, finish_reason="stop", embedding=token.step.embeddings[token.row]
            )
        params = self.request.params
        self.output_tokens += 1
        if self.output_tokens == 1:  # later ones may come from another worker
            self.cached_tokens = token.cached_tokens
        piece = self._utf8.decode(self._shown_bytes(token), final=bool(token.finish))
        text, stop = self._stops.feed(piece, may_stop=self.output_tokens > params.min_tokens)
        delta = Delta(self.index, text, [token.id])
        if params.logprobs is not None and token.step.logprobs is not None:
            row = token.step.logprobs.take(slice(token.row, token.row + 1))
            delta.logprobs = self._describe([token.id], row, params.logprobs)
        if params.prompt_logprobs is not None and self.output_tokens == 1:
            scores = token.step.prompt_logprobs[token.request_id]
            ids = self.request.prompt[1:].tolist()
            delta.prompt_logprobs = self._describe(ids, scores, params.prompt_logprobs)
        if stop is not None or token.finish:
            self._finish(delta, token, stop)
        if self._parser is not None:
            parts = self._parser.feed(delta.text, self.finished)
            delta.reasoning, delta.text, delta.calls = parts.reasoning, parts.text, parts.calls
            if parts.reasoning:
                self.reasoning_tokens = self.output_tokens
            if delta.finish_reason == "stop" and self._parser.call_count:
                delta.finish_reason = "tool_calls"
        return delta

    def _shown_bytes(self, token: Token) -> bytes:
        is_stop = token.finish == Finish.STOP and not self.request.params.include_stop_str_in_output
        hidden = is_stop or token.id in self._hidden_ids
        return b"" if hidden else self._tokenizer.token_bytes(token.id)

    def _finish(self, delta: Delta, token: Token, stop: str | None) -> None:
        self.finished = True
        delta.text += self._stops.held
        delta.finish_reason, delta.stop_reason = "stop", stop
        if (stop is None and token.finish == Finish.LENGTH) or (
            stop is not None and self.request.grammar
        ):
            delta.finish_reason = "length"
        elif stop is None and token.id in (self.request.params.stop_token_ids or ()):
            delta.stop_reason = token.id

    def _describe(self, ids: Sequence[int], scores: Logprobs, width: int) -> list[TokenLogprob]:
        def candidate(token_id: int, logprob: float, rank: int) -> Candidate:
            finite = logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
            return Candidate(token_id, self._tokenizer.token_bytes(token_id), finite, rank)

        return [
            TokenLogprob(
                candidate(token_id, logprob, rank),
                [candidate(top_ids[i], top[i], i + 1) for i in range(width)],
            )
            for token_id, logprob, rank, top_ids, top in zip(
                ids, *(column.tolist() for column in scores), strict=True
            )
        ]
