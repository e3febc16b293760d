"""Runs a job alone, to learn whether it is what crashes workers."""

from collections.abc import Callable

from llm_gateway.fleet.job import Job
from llm_gateway.fleet.link import WorkerLink

CRASHES_BEFORE_TRIAL = 2
# A crash loses only the last few tokens. So a job that gets this far past it did not cause it by
# what it computed, and need not keep the worker to itself. Each later trial is longer, in case
# it crashes workers only in company.
_PROOF_TOKENS = 32


class Trial:
    def __init__(self, job: Job, link: WorkerLink, on_end: Callable[[], None]) -> None:
        self.is_under_way = False
        self._job = job
        self._link = link
        self._on_end = on_end
        tokens = _PROOF_TOKENS * 4**job.acquittals
        self._goals = [len(output) + tokens for output in job.outputs]
        job.trial = self

    async def begin(self, has_room_elsewhere: bool) -> None:
        try:
            await self._link.isolate()
            if has_room_elsewhere and self._job.acquittals:  # a first trial is over sooner
                self._link.move_jobs("another request runs alone")
            self.is_under_way = True
            await self._link.submit(self._job, alone=True)
        except BaseException:
            self.end()
            raise

    def review(self) -> None:
        job = self._job
        if all(len(job.outputs[index]) >= self._goals[index] for index in job.open):
            job.suspicions, job.acquittals = [], job.acquittals + 1
            self.end()

    def end(self) -> None:
        if self._job.trial is self:
            self._job.trial = None
            self._link.end_isolation()
            self._on_end()
