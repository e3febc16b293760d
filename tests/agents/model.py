"""A scripted model with a real tokenizer and template, which holds a conversation."""

import json
from contextlib import contextmanager
from itertools import takewhile
from operator import eq

from llm_proto.hub.model_files import ModelFiles
from llm_text import TextModel
from tests.models import SMOL
from tests.scripted import ScriptedWorker
from tests.servers import Gateway

NAME, CONTEXT = "my-model", 65536
UNSCRIPTED = "Nothing to add."


def call(name, **arguments):
    """A tool call as this model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class ScriptedModel:
    """Gives its replies in turn, to the prompts that have a cue, and keeps those prompts.

    The cue sets a conversation apart from an agent's requests on the side, such as for a title.
    """

    def __init__(self):
        files = ModelFiles(SMOL)
        self._tokenizer, self._eos = TextModel(files).tokenizer, files.text_config["eos_token_id"]
        self.worker = ScriptedWorker(files.text_config["vocab_size"], CONTEXT)
        self.worker.script_for = self._script_for
        self.say(cue="")

    @contextmanager
    def served(self, *flags):
        names = "--served-model-name", NAME, "*"
        with Gateway(SMOL, "--worker", self.worker.address, *names, *flags) as gateway:
            yield gateway.ready()

    def say(self, *replies, cue):
        self._replies, self._cue, self.prompt_ids = list(replies), cue, []

    @property
    def prompts(self):
        return [self._tokenizer.decode(ids) for ids in self.prompt_ids]

    def _script_for(self, request):
        ids, reply = request.prompt.tolist(), UNSCRIPTED
        if self._cue in self._tokenizer.decode(ids):
            self.prompt_ids.append(ids)
            reply = self._replies.pop(0) if self._replies else UNSCRIPTED
        return [*self._tokenizer.encode(reply), self._eos]


def shared_tokens(earlier, later):
    """The length of two prompts' common prefix, which is what a prefix cache can reuse."""
    return sum(takewhile(bool, map(eq, earlier, later)))


if __name__ == "__main__":
    ModelFiles(SMOL)  # downloads the tokenizer, for a run that has no network
