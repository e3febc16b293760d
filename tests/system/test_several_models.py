"""Models of several tasks, each with its own settings, behind one gateway."""

import io
import re
import wave

import pytest

from tests.families.checkpoints import save_adapter
from tests.servers import Gateway

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
RERANK = {"query": "a", "documents": ["b", "c"]}


@pytest.fixture(scope="module")
def mixed(tiny, tmp_path_factory):
    def added(family, name, *flags):
        return "--add-model", tiny(family), "--served-model-name", name, *flags

    flags = "--served-model-name=speech", f"--chat-template={TEMPLATE}", "--max-num-seqs=4"
    flags += "--speculative-config=ngram", "--enable-lora", "--kvstore=local"
    flags += *added("bert", "embed"), *added("bert-1", "rank")
    adapter = f"--lora-modules=tuned={save_adapter(tiny('llama'), tmp_path_factory.mktemp('a'), 0)}"
    flags += added("llama", "chat", "--max-model-len=48", "-q=int8", adapter)
    with Gateway(tiny("whisper"), *flags) as gateway:
        yield gateway.ready()


def test_each_model_has_its_own_settings_and_is_listed_with_its_task(mixed, tiny):
    cards = mixed.call("/v1/models")[1]["data"]
    tasks = {"speech": "transcribe", "embed": "embed", "rank": "score", "chat": "generate"}
    assert {card["id"]: card["task"] for card in cards} == tasks | {"tuned": "generate"}
    assert [card["id"] for card in cards if card["max_model_len"] == 48] == ["chat", "tuned"]
    loaded = [each for each in mixed.events("model loaded") if each["quantization"] == "int8"]
    assert [(each["model"], each["drafter"]) for each in loaded] == [(str(tiny("llama")), "ngram")]


def test_a_request_with_no_model_goes_to_the_first_of_its_task(mixed):
    assert mixed.call("/v1/chat/completions", CHAT)[1]["model"] == "chat"
    assert mixed.call("/v1/embeddings", {"input": "a"})[1]["model"] == "embed"
    assert mixed.call("/v1/rerank", RERANK)[1]["model"] == "rank"  # though an embedder could too
    assert mixed.call("/tokenize", {"prompt": "a"})[1]["max_model_len"] == 48
    with wave.open(file := io.BytesIO(), "wb") as recording:
        recording.setparams((1, 2, 16000, 0, "NONE", ""))
        recording.writeframes(bytes(3200))
    mixed.client().audio.transcriptions.create(file=("a.wav", file.getvalue()), model="")


def test_a_request_for_another_task_is_told_which_model_would_do(mixed):
    status, reply = mixed.call("/v1/chat/completions", CHAT | {"model": "speech"})
    assert status == 400
    assert re.search("'speech' transcribes speech.* name 'chat'", reply["error"]["message"])
    status, reply = mixed.call("/v1/rerank", RERANK | {"model": "other"})
    assert (status, "Use 'rank' or 'embed'." in reply["error"]["message"]) == (404, True)


@pytest.mark.parametrize(
    ("shared", "own", "cause"),
    [
        (["--runner=generate"], [], "--runner generate needs a .* All the models share --runner"),
        ([], ["--max-model-len=99999"], "--max-model-len is 99,999"),  # a worker finds this one
    ],
)
def test_an_error_at_start_up_names_its_model(tiny, shared, own, cause):
    with Gateway(tiny(), *shared, "--add-model", tiny("bert"), *own) as gateway:
        assert gateway.process.wait() == 1
        gateway.logged(f"gateway: {tiny('bert')}: {cause}")
