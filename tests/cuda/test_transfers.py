import numpy as np
import pytest
import torch

from llm_engine.backends.cuda.transfers import HostDeviceCopier
from llm_engine.backends.registry import create_backend
from llm_proto.settings import EngineSettings
from tests.devices import CUDA, ON_GPU


@pytest.fixture
def driver():
    return create_backend(EngineSettings(backend=CUDA), torch.float16)._driver


def test_uploads_survive_the_reuse_of_pinned_memory(driver):
    transfers = HostDeviceCopier(driver, buffers=3, buffer_bytes=100)
    arrays = [np.arange(size, dtype=np.int32) + 1000 * size for size in range(90)]
    if ON_GPU:
        torch.cuda._sleep(10**8)  # so that the host is far ahead
    tensors = [transfers.upload(array) for array in arrays]
    got = transfers.download(tensors)()
    assert [array.tolist() for array in got] == [array.tolist() for array in arrays]


def test_a_download_is_of_the_values_when_it_was_queued(driver):
    transfers = HostDeviceCopier(driver)
    tensor = transfers.upload(np.float32([[1, 2], [3, 4]]))
    wait = transfers.download([tensor])
    transfers.write(tensor, np.zeros((2, 2), np.float32))
    assert wait()[0].tolist() == [[1, 2], [3, 4]]
