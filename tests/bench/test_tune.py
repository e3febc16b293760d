import json
import signal
from contextlib import contextmanager

import pytest
import yaml

from llm_gateway.bench import tuner
from llm_gateway.bench.load import LoadGenerator, LoadRun
from llm_gateway.bench.outcome import Outcome
from llm_gateway.bench.settings import GoalSettings, RequestSettings, TuneSettings, WorkloadSettings
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings
from tests.servers import Gateway, Server, children_of, is_gone, wait_for

SMALL = "--random-input-len=8", "--random-output-len=4", "--max-num-batched-tokens=64"


def tune(model, *options):
    return Server("llm_gateway", "tune", model, *SMALL, "--goodput", "ttft:60000", *options)


def test_the_limits_with_the_most_capacity_win(tiny, serve, tmp_path, monkeypatch):
    capacities, configs, server = {None: 10, 2: 5, 4: 30, 8: None, 16: 27}, [], serve(ttft=0.03)

    @contextmanager
    def serving(config):
        configs.append(yaml.safe_load(config))
        if not capacities[configs[-1].get("max-num-seqs")]:
            raise SetupError("Too little memory.")
        yield server.url

    def run(self, target, load, draw):
        ttft = 0.01 if load.rate <= capacities[configs[-1].get("max-num-seqs")] else 0.2
        return LoadRun([Outcome("random", 0, 0, [ttft], input_tokens=1, output_tokens=1)], 1)

    monkeypatch.setattr(tuner, "serving", serving)
    monkeypatch.setattr(LoadGenerator, "run", run)
    search = TuneSettings(
        search_max_num_seqs=(2, 4, 8, 16, 128),
        search_max_num_batched_tokens=(64,),
        output=str(tmp_path / "tuned.yaml"),
        result_filename=str(tmp_path / "trials.json"),
    )
    workload = WorkloadSettings(random_input_len=8, random_output_len=2)
    goal = GoalSettings(goodput=("ttft:100",))
    engine = EngineSettings(enable_prefix_caching=False)
    tuner.Tuner(str(tiny()), engine, search, RequestSettings(), workload, goal).run()
    assert yaml.safe_load((tmp_path / "tuned.yaml").read_text()) == {
        "model": str(tiny()),
        "max-num-seqs": 4,
        "max-num-batched-tokens": 64,
        "enable-prefix-caching": False,
        "slo-ttft-ms": 100,
    }
    saved = json.loads((tmp_path / "trials.json").read_text())
    assert 30 / 1.1 < saved["best"]["request_rate"] <= 30
    tried = [trial["max_num_seqs"] for trial in saved["trials"]]
    assert [tried.count(seqs) for seqs in (2, 8, 16, 128)] == [1, 0, 1, 0]


def test_the_file_that_it_writes_can_be_served(tiny, bench, tmp_path):
    path = tmp_path / "tuned.yaml"
    search = "--max-num-seqs=2", "--duration=0.2", "--min-prompts=4", "--precision=1"
    with tune(
        tiny(), *search, "--max-model-len=100", "--speculative-config=none", "-o", path
    ) as command:
        assert command.process.wait() == 0
    written = yaml.safe_load(path.read_text())
    assert (written["slo-ttft-ms"], written["speculative-config"]) == (60000, {"method": "none"})
    with Gateway(tiny(), "--config", path) as gateway:
        assert gateway.ready().call("/v1/models")[1]["data"][0]["max_model_len"] == 100
        options = "--dataset-name shared-prefix --prefix-len 40 --num-prefixes 1 --num-prompts 4"
        figures = bench(gateway.address, f"{options} --max-concurrency 1")
    assert (figures["total_input_tokens"], figures["total_output_tokens"]) == (4 * 64, 4 * 4)
    assert figures["prefix_cache_hit_share"] == 3 * 32 / (4 * 64)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_process_behind(tiny, tmp_path, number):
    with tune(tiny(), "-o", tmp_path / "tuned.yaml") as command:
        if number == signal.SIGTERM:
            command.logged("Bound ms")  # so that one signal comes in a trial, and one in a start
        wait_for(lambda: command.process.poll() or len(children_of(command.process, True)) >= 2)
        children = children_of(command.process, recursive=True)
        command.process.send_signal(number)
        assert command.process.wait() == 128 + number
        wait_for(lambda: all(map(is_gone, children)))
        assert "Traceback" not in command.log


def test_a_server_that_cannot_start_says_why(tiny, tmp_path):
    with tune(tiny(), "--max-model-len=5000", "-o", tmp_path / "tuned.yaml") as command:
        assert command.process.wait() == 1
        assert "The server did not start. --max-model-len is 5,000" in command.log
