"""A process whose parent has died while starting it ends, and leaves no traceback in the log."""

import os
import socket
import subprocess
import sys

import pytest

from tests.servers import PATIENCE

CUT = b'["dG9rZW4=", "dG9r'


@pytest.mark.parametrize(
    ("module", "given"),
    [("decoding.grammar.with_xgrammar.helper", CUT), ("worker.rank", b""), ("worker.rank", CUT)],
    ids=["grammar", "rank", "rank-cut"],
)
def test_a_helper_whose_input_is_cut_short(module, given):
    with socket.socket(socket.AF_UNIX) as control:
        done = subprocess.run(
            [sys.executable, "-m", f"llm_engine.{module}", str(control.fileno())],
            input=given,
            capture_output=True,
            pass_fds=[control.fileno()],
            start_new_session=True,
            timeout=PATIENCE,
        )
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.parametrize(("memory", "status"), [("1MiB", 0), ("lots", 1)])
def test_a_store_with_nobody_to_report_to(memory, status):
    reader, writer = os.pipe()
    os.close(reader)
    flags = "--supervised", "--listen=127.0.0.1:0", f"--memory={memory}", "--log-level=warning"
    with os.fdopen(writer, "wb") as output:
        done = subprocess.run(
            [sys.executable, "-m", "llm_kvstore", *flags],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
            timeout=PATIENCE,
        )
    assert (done.returncode, done.stderr) == (status, b"")
