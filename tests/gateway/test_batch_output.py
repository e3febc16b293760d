"""The output file of `gateway batch`."""

import stat

import pytest

from llm_gateway.commands.batch import BatchRunner
from llm_gateway.settings import BatchSettings


@pytest.mark.parametrize("mode", [0o600, 0o660])
def test_dropping_a_torn_row_keeps_the_files_mode(tmp_path, mode):
    requests, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests.write_text("{}\n")
    output.write_text('{"id":"batch_req_')
    output.chmod(mode)
    BatchRunner("model", BatchSettings(input_file=str(requests), output_file=str(output)))
    assert (output.read_text(), stat.S_IMODE(output.stat().st_mode)) == ("", mode)
