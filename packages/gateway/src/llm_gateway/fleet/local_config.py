"""Works out which local workers a gateway's flags ask for."""

from typing import NamedTuple

from llm_gateway.settings import ModelSettings
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings, Role

_LOCAL_ONLY = (
    "data_parallel_size",
    "kvstore",
    "kvstore_memory",
    "kvstore_dir",
    "prefill_workers",
    "decode_workers",
    "max_prefill_workers",
    "max_decode_workers",
)


class WorkerSlot(NamedTuple):
    """A place for one local worker."""

    role: Role
    number: int  # within its role, from 0
    is_fixed: bool  # else it is filled only while the load calls for it


class LocalWorkerSet(NamedTuple):
    """One model's local workers."""

    slots: list[WorkerSlot]
    engine: EngineSettings
    first_rank: int  # its first worker's --data-parallel-rank


def worker_sets(
    models: int, settings: ModelSettings, engine: EngineSettings
) -> list[LocalWorkerSet]:
    """Give every model the same slots, on one GPU after another."""
    slots = worker_slots(settings)
    return [LocalWorkerSet(slots, engine, index * len(slots)) for index in range(models)]


def worker_slots(settings: ModelSettings) -> list[WorkerSlot]:
    """Return the slots that each model gets."""
    given = [
        name for name in _LOCAL_ONLY if getattr(settings, name) != getattr(ModelSettings, name)
    ]
    if settings.worker:
        if given:
            raise SetupError(f"--{given[0].replace('_', '-')} has no effect with --worker.")
        return []
    if store_of(settings) != "local" and (settings.kvstore_memory or settings.kvstore_dir):
        raise SetupError("--kvstore-memory and --kvstore-dir need --kvstore local.")
    if not any(name.endswith("_workers") for name in given):
        return [WorkerSlot("both", number, True) for number in range(settings.data_parallel_size)]
    if not (settings.prefill_workers and settings.decode_workers) or "data_parallel_size" in given:
        raise SetupError(
            "Give both --prefill-workers and --decode-workers, in place of --data-parallel-size."
        )
    bounds: dict[Role, tuple[int, int]] = {
        "prefill": (settings.prefill_workers, settings.max_prefill_workers),
        "decode": (settings.decode_workers, settings.max_decode_workers),
    }
    for role, (least, most) in bounds.items():
        if 0 < most < least:
            raise SetupError(f"--max-{role}-workers is less than --{role}-workers.")
    return [
        WorkerSlot(role, number, number < least)
        for role, (least, most) in bounds.items()
        for number in range(most or least)
    ]


def store_of(settings: ModelSettings) -> str | None:
    return settings.kvstore or ("local" if settings.prefill_workers else None)
