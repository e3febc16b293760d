"""A worker's part of each trace: a submission's time in the queue, in prefill and in decode."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from llm_proto.observability.traces import Span, TraceContext, Tracer
from llm_proto.step import Step


@dataclass(eq=False)
class _Submission:
    parent: TraceContext
    arrived: float
    prompt_tokens: int
    open: int  # requests
    decode: Span | None = None


class RequestSpans:
    """Records the queue, prefill and decode spans of traced submissions.

    The choices of a submission share its spans: prefill ends with the first token of any.
    """

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._submissions: dict[int, _Submission] = {}  # by request id
        self._unstarted: set[int] = set()

    def open(
        self, ids: list[int], parent: TraceContext, arrived: float, prompt_tokens: int
    ) -> None:
        if self._tracer.is_on and parent.trace_id:
            submission = _Submission(parent, arrived, prompt_tokens, len(ids))
            self._submissions |= dict.fromkeys(ids, submission)
            self._unstarted.update(ids)

    def on_step(self, step: Step) -> None:
        if self._unstarted and step.queued is not None:
            ids = step.request_ids.tolist()
            for request_id in self._unstarted.intersection(ids):
                row = ids.index(request_id)
                self._start(request_id, float(step.queued[row]), int(step.cached_tokens[row]))
        if self._submissions:
            self.close(step.request_ids[step.finishes != 0].tolist())

    def close(self, ids: Iterable[int], error: str | None = None) -> None:
        for request_id in ids:
            self._unstarted.discard(request_id)
            if submission := self._submissions.pop(request_id, None):
                submission.open -= 1
                if not submission.open:
                    last = submission.decode or self._span("queue", submission, submission.arrived)
                    last.end(error=error)

    def _start(self, request_id: int, queued: float, cached: int) -> None:
        self._unstarted.remove(request_id)
        submission, now = self._submissions[request_id], time.monotonic()
        if submission.decode is None:
            began = min(submission.arrived + queued, now)
            self._span("queue", submission, submission.arrived).end(at=began)
            usage = {
                "gen_ai.usage.input_tokens": submission.prompt_tokens,
                "gen_ai.usage.cache_read.input_tokens": cached,
            }
            self._span("prefill", submission, began).end(usage, at=now)
            submission.decode = self._span("decode", submission, now)

    def _span(self, name: str, submission: _Submission, start: float) -> Span:
        return self._tracer.start(name, submission.parent, start)
