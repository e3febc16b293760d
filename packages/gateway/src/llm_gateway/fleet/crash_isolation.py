"""Runs a request group alone on a worker, to learn whether it is what crashes workers."""

from collections.abc import Callable

from llm_gateway.fleet.link import WorkerLink
from llm_gateway.fleet.request_group import RequestGroup

_CRASHES_BEFORE_ISOLATION = 2
# A crash loses only the last few tokens. So a group that gets this far past it did not cause it by
# what it computed, and need not keep the worker to itself. Each later run is longer, in case the
# group crashes workers only in company.
_CLEAN_RUN_TOKENS = 32


def needs_isolation(group: RequestGroup) -> bool:
    return group.crashes >= _CRASHES_BEFORE_ISOLATION


class IsolatedRun:
    """Has a worker set all else aside until a group ends, is lost or has got far enough."""

    def __init__(self, group: RequestGroup, link: WorkerLink, on_end: Callable[[], None]) -> None:
        self.is_alone = False
        self._group = group
        self._link = link
        self._on_end = on_end
        tokens = _CLEAN_RUN_TOKENS * 4**group.clean_runs
        self._goals = [len(output) + tokens for output in group.outputs]
        group.isolated_run = self

    async def begin(self, has_room_elsewhere: bool) -> None:
        try:
            await self._link.isolate()
            if has_room_elsewhere and self._group.clean_runs:  # a first run is over sooner
                self._link.move_groups("another request runs alone")
            self.is_alone = True
            await self._link.submit(self._group, alone=True)
        except BaseException:
            self._end()
            raise

    def on_progress(self) -> None:
        group = self._group
        if all(len(group.outputs[index]) >= self._goals[index] for index in group.open):
            group.suspected_crashes, group.clean_runs = [], group.clean_runs + 1
            self._end()

    def on_loss(self) -> None:
        self._end()

    def _end(self) -> None:
        if self._group.isolated_run is self:
            self._group.isolated_run = None
            self._link.end_isolation()
            self._on_end()
