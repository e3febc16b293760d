"""What `/metrics` and `gateway bench` say of a real server's drafts."""

import json

from tests.servers import Gateway, wait_for

PREFIX = "vllm:spec_decode_num_"


def test_a_model_that_drafts_for_itself_has_every_draft_accepted(tiny, bench, capsys):
    config = {"model": str(tiny()), "adaptive": False, "num_speculative_tokens": 3}
    with Gateway(tiny(), f"--speculative-config={json.dumps(config)}") as gateway:
        body = {"prompt": "a", "max_tokens": 50, "ignore_eos": True}
        assert gateway.ready().call("/v1/completions", body)[0] == 200
        gateway_url = f"http://{gateway.address}"
        wait_for(lambda: gateway.metrics()[f"{PREFIX}drafts_total"])
        found = bench(gateway_url, "--num-prompts=4 --random-output-len=64")
        metrics = gateway.metrics()
    drafts, tokens = found["spec_decode_num_drafts"], found["spec_decode_draft_tokens"]
    assert (found["spec_decode_acceptance_rate"], found["completed"]) == (100, 4)
    assert 4 * 12 <= drafts <= 4 * 17
    assert 2.7 * drafts < tokens <= 3 * drafts
    assert found["spec_decode_acceptance_length"] == 1 + tokens / drafts
    assert found["spec_decode_per_position_acceptance_rates"][0] == 1
    assert f"100.0% of {tokens} draft tokens" in capsys.readouterr().out
    # The server's totals also have the first request, which the run leaves out.
    accepted = metrics[f"{PREFIX}accepted_tokens_total"]
    assert accepted == metrics[f"{PREFIX}accepted_tokens_per_pos_total"] > tokens + 25


def test_a_server_that_does_not_speculate_has_no_figures(serve, bench, capsys):
    assert bench(serve().url, "--num-prompts=2")["spec_decode_num_drafts"] is None
    assert "Speculation" not in capsys.readouterr().out
