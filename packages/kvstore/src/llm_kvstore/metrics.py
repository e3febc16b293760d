"""The store's metrics, for Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from llm_kvstore.disk import DiskTier
from llm_kvstore.store import Store
from llm_proto.errors import SetupError
from llm_proto.transport.addresses import Address


def serve_metrics(address: Address, store: Store, disk: DiskTier | None) -> Address:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Collector(store, disk))
    try:
        server, _ = start_http_server(address.port, address.host, registry)
    except OSError as error:
        raise SetupError(f"Cannot listen on {address}: {error.strerror}. Choose another.") from None
    return Address.of(server.socket)


class _Collector:
    def __init__(self, store: Store, disk: DiskTier | None) -> None:
        self._store = store
        self._disk = disk

    def collect(self) -> Iterator[Metric]:
        name, memory = "throughline_kvstore", self._store.memory
        blocks = CounterMetricFamily(
            f"{name}_blocks", "Blocks, by event.", labels=["event", "tier"]
        )
        counts = {**self._store.counts, ("evicted", "memory"): memory.evictions}
        for labels, count in sorted(counts.items()):
            blocks.add_metric(labels, count)
        used = GaugeMetricFamily(f"{name}_used_bytes", "What a tier holds.", labels=["tier"])
        used.add_metric(["memory"], memory.used)
        if self._disk is not None:
            used.add_metric(["disk"], self._disk.used)
        leases = GaugeMetricFamily(f"{name}_leases", "Not yet used.", len(self._store.leases))
        yield from (blocks, used, leases)
