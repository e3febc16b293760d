"""The engine's side of a task, and how it is found."""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from llm_engine.decoding.verifier import DraftVerifier
from llm_engine.execution.output import StepOutput
from llm_engine.models.base import Model
from llm_engine.models.loading import ModelLoader
from llm_proto.request import Request


class TaskSpec(NamedTuple):
    """What the engine does differently for one task. `llm_proto.tasks` has the gateway's part."""

    output: Callable[[Model, DraftVerifier], StepOutput]
    check: Callable[[Request], None] = lambda request: None  # raises `InvalidRequest`
    needs_whole_prompt: bool = False  # in one step, and so with no prefix caching
    reads_first_row: bool = False  # of each sequence's hidden states, and no other


def task_spec(loader: ModelLoader) -> TaskSpec:
    """The spec of the model's task, from `create_spec` in the module that has the task's name."""
    spec: TaskSpec = import_module(f"llm_engine.tasks.{loader.task}").create_spec(loader)
    return spec
