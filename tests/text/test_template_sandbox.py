"""The short cuts in the templates' sandbox allow and refuse what Jinja's own does."""

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llm_proto import InvalidRequest
from llm_text.chat import ChatTemplate

MESSAGES = [{"role": "user", "items": "a", "pop": "b", "_own": "c"}]
SETTING = "{%% set ns = namespace(a=1, _b=2, f='{0}'.format) %%}"
SETTING += "{%% for m in messages %%}{{ %s }}{%% endfor %%}"


@pytest.mark.parametrize(
    "expression",
    [
        *("m.role", "m.other", "m.other.deeper", "m._own", "m.get('role')", "m.items() | list"),
        *("m.pop", "m.pop('role')", "m.clear()", "m.__class__", "m.get.__self__"),
        *("ns.a", "ns._b", "ns.other", "ns.f(1)", "ns.__class__"),
        *("loop.index", "loop.last", "loop.previtem", "loop._length", "loop.cycle(1, 2)"),
    ],
)
def test_an_attribute_is_what_it_is_in_jinja(expression):
    def outcome(render, error):
        try:
            return render(SETTING % expression)
        except error:
            return None

    theirs = ImmutableSandboxedEnvironment().from_string
    expected = outcome(lambda source: theirs(source).render(messages=MESSAGES), Exception)
    got = outcome(lambda source: ChatTemplate(source, {}).render(MESSAGES, True), InvalidRequest)
    assert got == expected
