"""Starts engines of several ranks, and compares what they give."""

import re
from contextlib import closing

import psutil
import pytest

from llm_engine import LLM

_SIZES = {"tp": "tensor", "pp": "pipeline", "dcp": "decode_context"}


def settings_of(layout):
    """From such as "tp2 pp2 ep"."""
    found = re.findall(r"([a-z]+)(\d)", layout)
    sizes = {f"{_SIZES[name]}_parallel_size": int(size) for name, size in found}
    return sizes | {"enable_expert_parallel": "ep" in layout.split()}


def started(folder, layout="", **settings):
    return closing(LLM(folder, dtype="float32", **settings_of(layout), **settings))


def ranks_of(process=None):
    """The processes that it has started as ranks, by their numbers."""
    lines = {c: c.cmdline() for c in (process or psutil.Process()).children() if _lives(c)}
    return {int(line[-1]): c for c, line in lines.items() if "llm_engine.worker.rank" in line}


def assert_alike(results, expected):
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
        assert _logprobs(ours) == pytest.approx(_logprobs(theirs), abs=1e-3)


def _logprobs(result):
    rows = [*(result.prompt_logprobs or [])[1:], *result.outputs[0].logprobs]
    return [value for row in rows for value in sorted(each.logprob for each in row.values())]


def _lives(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
