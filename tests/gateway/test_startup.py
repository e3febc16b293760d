"""The `gateway` command starts its workers first, so that its slow imports overlap with theirs."""

import json
import subprocess
import sys

SLOW = {"grpclib", "hypercorn", "jinja2", "starlette", "tokenizers", "torch", "transformers"}
STOP_AT_THE_WORKERS = """
import json, sys
from llm_gateway import cli

def stop(worker_sets, settings, *rest):
    print(json.dumps([settings.tool_call_parser, list(sys.modules)]))
    sys.exit()

cli.LocalWorkers = stop
cli.main()
"""


def test_the_workers_start_before_the_slow_imports():
    flags = "--port=0", "--grpc-port=0", "--tool-call-parser=granite"
    command = [sys.executable, "-c", STOP_AT_THE_WORKERS, "serve", "model", *flags]
    parser, modules = json.loads(subprocess.check_output(command))
    assert parser == "granite"
    assert not SLOW.intersection(modules)
