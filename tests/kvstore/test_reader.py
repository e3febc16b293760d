"""Reading many batches at once gives what one channel would."""

from contextlib import closing

import numpy as np
import pytest

from llm_kvstore.bulk_reader import BulkReader
from llm_kvstore.protocol import Deadline
from tests.kvstore.users import content, keys, using
from tests.servers import PATIENCE, Store, wait_for

SIZE, BATCH, MISSING = 2**16, 4, 99


@pytest.fixture(scope="module")
def user():
    with using(Store()) as user:
        assert user.put(range(20)) == 20
        yield user


@pytest.fixture(params=[True, False], ids=["shared", "tcp"])
def reader(user, request, monkeypatch):
    monkeypatch.setattr("llm_kvstore.bulk_client._BUFFER_BYTES", BATCH * SIZE)
    return BulkReader(user.client, SIZE, request.param)


def patient():
    return Deadline(PATIENCE)


def read(reader, numbers):
    """How many came. They must be the right ones."""
    blocks = [block.copy() for batch in reader.read(keys(numbers), patient) for block in batch]
    assert all(map(np.array_equal, blocks, map(content, numbers)))
    return len(blocks)


def test_blocks_come_in_order_up_to_the_first_miss(reader):
    for length in range(19):
        assert read(reader, range(length)) == length
        assert read(reader, [*range(length), MISSING, *range(9)]) == length


def test_the_next_batch_moves_while_the_caller_has_the_last(user, reader):
    before = user.store.count("read", "memory")
    with closing(reader.read(keys(range(20)), patient)) as batches:
        first = next(batches)
        wait_for(lambda: user.store.count("read", "memory") == before + 2 * BATCH)
        assert np.array_equal(first, [content(number) for number in range(BATCH)])
    assert read(reader, range(19, 0, -1)) == 19


def test_what_came_before_the_deadline_is_kept(reader):
    deadline, counts = patient(), []

    def consume():
        for batch in reader.read(keys(range(20)), lambda: Deadline(deadline.left())):
            deadline.at = 0
            counts.append(len(batch))

    with pytest.raises(TimeoutError):
        consume()
    assert counts in ([BATCH], [BATCH, BATCH])
    assert read(reader, range(20)) == 20
