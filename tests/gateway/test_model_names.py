"""Which model a name with wildcards stands for."""

import pytest

from llm_gateway.model_config import model_configs
from llm_gateway.models import MAX_MATCHED_NAME, ServedModel, match_pattern
from llm_proto.errors import SetupError


def names(models, *given):
    values = {"models": [{"model": model} for model in models], "served_model_name": given}
    return [config.names for config in model_configs(values)]


def test_a_model_is_listed_under_its_exact_names_or_else_its_own():
    assert names(["m"], "*", "a", "b") == [(["a", "b"], ["*"])]
    assert names(["m"], "claude-*") == [(["m"], ["claude-*"])]
    assert names(["m", "n"], "a", "*") == [(["a"], []), (["n"], ["*"])]


@pytest.mark.parametrize("given", [("*", "*"), ("n", "*"), ("*",), ("a", "b", "*")])
def test_models_cannot_share_a_name_or_a_pattern(given):
    with pytest.raises(SetupError, match="a name of its own"):
        names(["m", "n"], *given)


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("org/any.thing", 0),
        ("claude-opus-5", 1),
        ("Claude-opus-5", 0),
        ("claude-haiku-4", 2),
        ("opus[1m]?", 3),
        ("opus1x", 0),
        ("a" * MAX_MATCHED_NAME, 0),
        ("a" * (MAX_MATCHED_NAME + 1), None),
        (" ", None),
    ],
)
def test_the_longest_pattern_wins_and_only_the_star_is_special(name, index):
    patterns = "*", "claude-*", "claude-*aiku*", "*[1m]?"
    models = [ServedModel([], "", None, None, patterns=[pattern]) for pattern in patterns]
    assert match_pattern(models, name) == index
