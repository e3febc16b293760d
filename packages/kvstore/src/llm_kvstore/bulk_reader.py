"""Reads a long run of blocks from a store, in batches that overlap."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
from numpy.typing import NDArray

from llm_kvstore.bulk_client import BulkChannel
from llm_kvstore.client import StoreClient
from llm_kvstore.protocol import Deadline

_CHANNELS = 2


class BulkReader:
    """Reads blocks of one size for one thread at a time, over several channels.

    So the store finds and sends the next batch while the caller copies the last.
    """

    def __init__(self, client: StoreClient, size: int, share_memory: bool = True) -> None:
        self._channels = [BulkChannel(client, size, share_memory) for _ in range(_CHANNELS)]
        self._threads = ThreadPoolExecutor(_CHANNELS, "kv-load")

    def read(
        self, keys: Sequence[bytes], next_deadline: Callable[[], Deadline], trace: str = ""
    ) -> Generator[NDArray[np.uint8], None, None]:
        """Yield the blocks in order, up to the first that is missing or damaged.

        A batch is [blocks, size], and holds until the next is asked for. Each gets its deadline as
        it starts. End or close one read before the next.
        """
        most = self._channels[0].capacity
        batches = (keys[start : start + most] for start in range(0, len(keys), most))
        pending: deque[tuple[BulkChannel, int, Future[int]]] = deque()

        def start_next(channel: BulkChannel) -> None:
            if batch := next(batches, None):
                get = self._threads.submit(lambda: channel.get(batch, next_deadline(), trace))
                pending.append((channel, len(batch), get))

        try:
            for channel in self._channels:
                start_next(channel)
            while pending:
                channel, asked, get = pending.popleft()
                if count := get.result():
                    yield channel.blocks[:count]
                if count < asked:
                    return
                start_next(channel)
        finally:
            wait([get for _, _, get in pending])  # or they would write into the next read's batches
