"""The inputs of a model that takes each prompt whole, in one step."""

import numpy as np
import torch

from llm_engine.backends.contract import Backend
from llm_engine.execution.inputs import StepInput
from llm_engine.models.base import Model
from llm_engine.scheduling.output import SchedulerOutput
from llm_proto.request import Tokens


class PositionIdsInput(StepInput):
    """Gives each token the row that its model names in the table of positions and token types."""

    def __init__(self, backend: Backend, model: Model) -> None:
        self._backend, self._model = backend, model
        self._ids: dict[int, Tokens] = {}  # by slot
        self.fields = {"position_ids": backend.zeros(backend.capacity.tokens, dtype=torch.int32)}

    def fill(self, plan: SchedulerOutput) -> None:
        for new in plan.arrivals:
            self._ids[new.slot] = self._model.position_ids(new.request)
        ids = np.concatenate([self._ids[slot] for slot in plan.slots.tolist()], dtype=np.int32)
        self._backend.write(self.fields["position_ids"][: len(ids)], ids)


class FirstRowsInput(StepInput):
    """Names each prompt's first row, so that a model's last layer can leave out the others."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.fields = {"first_rows": backend.zeros(backend.most_entries, dtype=torch.int32)}

    def fill(self, plan: SchedulerOutput) -> None:
        rows = np.zeros(self._backend.most_entries, np.int32)  # a spare entry's must exist too
        rows[1 : len(plan)] = plan.counts.cumsum()[:-1]
        self._backend.write(self.fields["first_rows"], rows)
