"""/metrics, the alert rules and the dashboard, as Prometheus's own programs judge them."""

import json
import re
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import httpx2
import pytest
import yaml

from tests.servers import Gateway, program, wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"
CONFIG, ALERTS, CASES = (
    DEPLOY / "prometheus" / name for name in ("prometheus.yml", "alerts.yml", "alerts_test.yml")
)
DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
SELECTOR = re.compile(r"(?:vllm:\w+|throughline_\w+|\bup\b)(?:\{.*?\})?")


def promtool(*args, text=None):
    command = [program("promtool"), *args]
    return subprocess.run(
        command, input=text, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def use(gateway):
    body = {"prompt": "word " * 20, "max_tokens": 99, "ignore_eos": True}
    assert gateway.call("/v1/completions", body, {"x-api-key": "a"})[0] == 200


@pytest.fixture(scope="module")
def served(tiny):
    with Gateway(tiny(), "--served-model-name=small", "--api-key=a") as gateway:
        use(gateway.ready())
        yield gateway


@pytest.fixture(scope="module")
def query(served, tmp_path_factory):
    """Evaluates PromQL on a Prometheus that has our configuration, and scrapes the gateway."""
    folder = tmp_path_factory.mktemp("prometheus")
    config = yaml.safe_load(CONFIG.read_text())
    config["global"]["scrape_interval"] = "250ms"
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [str(served.address)]
    (folder / CONFIG.name).write_text(yaml.safe_dump(config))
    shutil.copy(ALERTS, folder)
    log = folder / "log"
    command = [
        program("prometheus"),
        f"--config.file={folder / CONFIG.name}",
        f"--storage.tsdb.path={folder / 'data'}",
        "--web.listen-address=127.0.0.1:0",
    ]

    def logged(pattern):
        assert process.poll() is None, log.read_text()
        return re.search(pattern, log.read_text())

    def evaluate(expression):
        reply = http.get("/api/v1/query", params={"query": expression}).json()
        assert reply["status"] == "success", (expression, reply)
        return reply["data"]["result"]

    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            wait_for(lambda: logged("Server is ready"))
            address = wait_for(lambda: logged(r'"Listening on".* address=(\S+)'))[1]
            with httpx2.Client(base_url=f"http://{address}", trust_env=False) as http:
                assert wait_for(lambda: evaluate("up"))[0]["value"][1] == "1"
                # A rate needs a counter to rise between two scrapes. A worker's own rise last,
                # with its heartbeat.
                rises = "vllm:iteration_tokens_total_count", "throughline_goodput_requests_total"
                for name in rises:
                    wait_for(lambda name=name: evaluate(f"{name} > 0"))
                use(served)
                for name in rises:
                    wait_for(lambda name=name: evaluate(f"rate({name}[5m]) > 0"))
                yield evaluate
        finally:
            process.kill()


def test_promtool_faults_nothing_but_the_names_that_are_vllms(served):
    with closing(served.send("/metrics")) as connection:
        text = connection.getresponse().read().decode()
    expected = re.compile(
        r"vllm:\w+ metric names should not contain ':'"
        r'|vllm:iteration_tokens_total non-counter metrics should not have "_total" suffix'
    )
    complaints = promtool("check", "metrics", text=text).stdout.splitlines()
    assert any(map(expected.fullmatch, complaints))
    assert [line for line in complaints if not expected.fullmatch(line)] == []


@pytest.mark.parametrize("command", [("check", "config", CONFIG), ("test", "rules", CASES)])
def test_promtool_accepts_the_rules_and_their_cases(command):
    result = promtool(*command)
    assert result.returncode == 0, result.stdout


def test_every_alert_has_a_case_in_which_it_fires_and_one_in_which_it_does_not():
    tests = yaml.safe_load(CASES.read_text())["tests"]
    cases = {(c["alertname"], "exp_alerts" in c) for test in tests for c in test["alert_rule_test"]}
    assert cases == {(rule["alert"], fires) for rule in RULES for fires in (True, False)}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_an_alert_reads_series_that_exist_and_is_quiet_on_a_healthy_gateway(query, rule):
    selectors = SELECTOR.findall(rule["expr"])
    assert selectors
    assert [selector for selector in selectors if not query(selector)] == []
    assert query(rule["expr"]) == []


@pytest.mark.parametrize(
    "panel", [p for p in DASHBOARD["panels"] if p["type"] != "row"], ids=lambda p: p["title"]
)
def test_a_dashboard_panel_has_numbers_and_the_labels_of_its_legend(query, panel):
    variables = {"model": "small", "gateway": ".*", "__rate_interval": "5m"}
    assert panel["targets"]
    for target in panel["targets"]:
        results = query(re.sub(r"\$(\w+)", lambda match: variables[match[1]], target["expr"]))
        assert results, target
        for result in results:
            assert float(result["value"][1]) >= 0, target  # which NaN is not
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) == set(result["metric"])


def test_the_dashboards_variables_offer_the_model_and_the_gateway(query, served):
    offered = {}
    for variable in DASHBOARD["templating"]["list"]:
        if match := re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]):
            results = query(match[1].replace("$model", "small"))
            offered[variable["name"]] = {result["metric"][match[2]] for result in results}
    assert offered == {"model": {"small"}, "gateway": {str(served.address)}}
