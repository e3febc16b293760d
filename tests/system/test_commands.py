"""`gateway chat` and `gateway batch`."""

import json
import signal
import subprocess
import sys

import pytest

from llm_gateway.commands import batch, chat
from llm_gateway.settings import BatchSettings, ChatSettings
from llm_proto import SetupError
from tests.models import SMOL
from tests.servers import PATIENCE, Server, wait_for


def run(*arguments, typed=""):
    command = [sys.executable, "-m", "llm_gateway", *map(str, arguments)]
    return subprocess.run(command, input=typed, capture_output=True, text=True)


def test_chat_keeps_the_history_and_shows_no_control_characters(scripted):
    gateway = scripted("<think>hm</think>Hi\x1b[2J there")
    done = run("chat", "--url", f"http://{gateway.address}", "--system-prompt=S", typed="a\n\nb\n")
    assert (done.returncode, done.stdout.count("Hi[2J there\n")) == (0, 2)
    assert gateway.prompt().startswith(
        "<system>S<eos><user>a<eos><assistant>Hi\x1b[2J there<eos><user>b"
    )


def test_chat_reports_a_failure(scripted):
    done = run("chat", "--url", f"http://{scripted('Half', fails=True).address}/v1", "-q", "a")
    assert (done.returncode, done.stdout, "not finite" in done.stderr) == (1, "Half\n", True)


def test_chat_says_when_its_url_is_not_a_gateways(scripted):
    page = f"http://{scripted('').address}/?"
    with pytest.raises(SetupError, match="lists no model"):
        chat.chat(ChatSettings(url=page))


def line(name, url="/v1/completions", **body):
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


def rows(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


LINES = [
    line("good", prompt="1, 2, 3,", temperature=0, max_tokens=3),
    "{cut",
    line("range", prompt="a", top_p=7),
    line("route", "/v1/nothing"),
    line("verb", prompt="a").replace("POST", "GET"),
    line(
        "chat é\u2028",
        "/v1/chat/completions",
        messages=[{"role": "user", "content": "Hi"}],
        max_tokens=1,
        stream=True,
    ),
]


def test_each_line_of_a_batch_gets_its_row(worker, tmp_path):
    (tmp_path / "in").write_bytes("\r\n".join(LINES).encode("utf-16"))
    done = run(
        "batch", SMOL, "--worker", worker.address, "-i", tmp_path / "in", "-o", tmp_path / "out"
    )
    assert "6 rows are in" in done.stdout, done.stderr
    found = {row["custom_id"]: row for row in rows(tmp_path / "out")}
    assert found["good"]["response"]["body"]["choices"][0]["text"] == " 4,"
    assert found["chat é\u2028"]["response"]["body"]["object"] == "chat.completion"
    for name, cause in ((None, "JSON"), ("range", "top_p"), ("route", "url"), ("verb", "GET")):
        assert cause in found[name]["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " \r\n \r\n"])
def test_a_batch_is_read_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (path := tmp_path / "in").write_bytes((ending + ending.join(LINES) + ending).encode(encoding))
    (clean := tmp_path / "clean").write_text("\n".join(LINES), "utf-8")
    found, expected = (list(batch._read_lines(each, "m")) for each in (path, clean))
    assert [each.data.decode() for each in found] == LINES
    assert [each.id for each in found] == [each.id for each in expected]  # so that it resumes


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (" \n", "is empty"),
        (f"[{LINES[0]}]", "is a JSON array"),
        (f"[\n{LINES[0]},\n{LINES[2]}\n]", "is a JSON array"),
        (json.dumps(json.loads(LINES[0]), indent=2), "is indented JSON"),
    ],
)
def test_a_file_that_is_not_lines_of_requests_is_refused_whole(tmp_path, content, cause):
    (path := tmp_path / "in").write_text(content)
    with pytest.raises(SetupError, match=cause):
        batch.BatchRunner(
            "m", BatchSettings(input_file=str(path), output_file=str(tmp_path / "out"))
        )
    assert not (tmp_path / "out").exists()


def test_an_interrupted_batch_resumes(tiny, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    source.write_text(
        "\n".join(line(f"{i}", prompt="a", max_tokens=200, ignore_eos=True) for i in range(40))
    )
    arguments = "batch", tiny(), "-i", source, "-o", out
    with Server("llm_gateway", *arguments, "--max-concurrency=1") as first:
        wait_for(lambda: out.exists() and out.stat().st_size)
        first.process.send_signal(signal.SIGINT)
        assert first.process.wait(PATIENCE) == 1
        assert "Run the same command to resume" in first.log
    before = rows(out)
    out.write_bytes(out.read_bytes() + b'{"id":"batch_req_cut')
    assert run(*arguments).returncode == 0
    assert rows(out)[: len(before)] == before
    assert sorted(int(row["custom_id"]) for row in rows(out)) == list(range(40))


def test_a_batch_does_not_overwrite_another_file(tmp_path):
    (path := tmp_path / "in").write_text(LINES[0])
    with pytest.raises(SetupError, match="do not come from this input"):
        batch.BatchRunner("m", BatchSettings(input_file=str(path), output_file=str(path)))
    assert path.read_text() == LINES[0]


def test_a_corrected_line_is_run_again_but_another_model_is_refused(worker, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    files = "--worker", worker.address, "-i", source, "-o", out
    source.write_text("\n".join(LINES[:2]))
    run("batch", SMOL, *files)
    (good,) = [row for row in rows(out) if not row["error"]]
    source.write_text("\n".join([LINES[0], line("mended", prompt="a")]))
    assert "2 rows" in run("batch", SMOL, *files).stdout
    assert (rows(out)[0], [row["custom_id"] for row in rows(out)]) == (good, ["good", "mended"])
    assert "this input and model" in run("batch", "other", *files).stderr
