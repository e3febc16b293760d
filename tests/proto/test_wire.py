import subprocess
import sys

import numpy as np
import pytest

from llm_proto import InvalidRequest, SamplingParams, wire
from llm_proto.hashes import block_hashes, root_hash
from llm_proto.request import Request
from llm_proto.step import Logprobs, Step


def through_bytes(message):
    return type(message).parse(bytes(message))


@pytest.mark.parametrize(
    "params",
    [
        SamplingParams(temperature=0, max_tokens=None, logit_bias={}, stop_token_ids=[]),
        SamplingParams(
            top_p=0.9,
            top_k=-1,
            logprobs=0,
            prompt_logprobs=0,
            logit_bias={0: 0.0, 5: -1.5},
            stop_token_ids=[0, 9],
            min_tokens=2,
            ignore_eos=True,
        ),
    ],
)
def test_a_request_arrives_unchanged(params):
    prompts = np.int32([0, 2**31 - 1]), np.int32([4])
    sent = [
        Request(7 + i, prompts[i // 2], params.for_choice(seed), (2, 3), -(2**31), "sält")
        for i, seed in enumerate([-(2**63), 0, 5])
    ]
    message = through_bytes(wire.encode_submit(sent))
    assert len(message.prompts) == 2
    for got, request in zip(wire.decode_submit(message), sent, strict=True):
        assert got.prompt.tolist() == request.prompt.tolist()
        assert vars(got) | {"prompt": None} == vars(request) | {"prompt": None}


def test_the_receiver_checks_ranges_and_columns_again():
    message = wire.encode_submit([Request(1, np.ones(1, np.int32), SamplingParams())])
    message.sampling.top_p = 7
    with pytest.raises(InvalidRequest, match="top_p"):
        wire.decode_submit(message)
    message.seeds = b""
    with pytest.raises(InvalidRequest, match="columns"):
        wire.decode_submit(message)


@pytest.mark.parametrize("width", [0, 2])
def test_a_step_arrives_unchanged(width):
    top = np.arange(2 * width).reshape(2, width)
    scores = Logprobs(np.float32([-1, -2]), np.int32([1, 2]), top.astype("i4"), top.astype("f4"))
    columns = np.uint64([2**39, 2]), np.int32([5, 6]), np.uint8([0, 2]), np.int32([16, 0])
    got = wire.decode_step(through_bytes(wire.encode_step(Step(*columns, scores, {2: scores}))))
    assert [token[:4] for token in got] == [(2**39, 5, 0, 16), (2, 6, 2, 0)]
    for arrived in (got.logprobs, got.prompt_logprobs[2]):
        assert all(np.array_equal(a, b) for a, b in zip(arrived, scores, strict=True))


def test_a_step_with_a_short_column_is_refused():
    with pytest.raises(ValueError, match="reshape"):
        wire.decode_step(wire.messages.Step(finishes=b"\0\0", request_ids=bytes(8)))


def test_block_hashes_are_the_same_in_another_process():
    code = (
        "import numpy; from llm_proto.hashes import *; "
        "print(block_hashes(root_hash(b'm', cache_salt='s'), numpy.arange(16), 16)[0].hex())"
    )
    theirs = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    (ours,) = block_hashes(root_hash(b"m", cache_salt="s"), np.arange(16), 16)
    assert theirs.strip() == ours.hex()


def test_one_extra_cannot_pose_as_another():
    extras = [{}, {"a": "x"}, {"b": "x"}, {"ax": ""}, {"a": "x", "b": "y"}, {"a": "xby"}]
    assert len({root_hash(b"m", **extra) for extra in extras}) == len(extras)
