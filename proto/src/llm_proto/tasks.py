"""The tasks that a model can be served for, as far as a gateway must know them."""

from typing import Literal, NamedTuple

Task = Literal["generate", "embed", "score", "classify", "transcribe"]


class TaskInfo(NamedTuple):
    """What both ends of a link know of a task. The engine has a `TaskSpec` for the rest."""

    generates: bool  # otherwise a request gets one token, which only carries its pooled result
    does: str  # for errors, after a model's name
    remedy: str = ""  # how to get it from a model that is served for another task


TASKS: dict[Task, TaskInfo] = {
    "generate": TaskInfo(generates=True, does="generates text"),
    "embed": TaskInfo(
        generates=False,
        does="gives only embeddings",
        remedy="To get embeddings from it, start it with --runner pooling",
    ),
    "score": TaskInfo(generates=False, does="scores pairs of texts"),
    "classify": TaskInfo(generates=False, does="sorts texts into several classes"),
    "transcribe": TaskInfo(generates=True, does="transcribes speech"),
}


def longest_sequence(task: Task, max_model_len: int) -> int:
    """The most tokens that a sequence can reach.

    The model never reads the token that carries a pooled result, so that lies beyond its context.
    """
    return max_model_len if TASKS[task].generates else max_model_len + 1
