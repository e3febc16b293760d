"""One tenant's records, as one request reads them."""

from collections.abc import Iterable

from llm_gateway.dialects.base import Json
from llm_gateway.dialects.json_text import encode_json
from llm_gateway.dialects.responses.input_items import is_reference
from llm_gateway.dialects.responses.members import member, placed
from llm_gateway.service.storage.backend import Backend
from llm_gateway.service.storage.ids import NotStored, home_of
from llm_gateway.service.storage.records import INPUT, TURN, Turn, unpack
from llm_proto.errors import InvalidRequest

RECORDS_A_READ = 32


class TenantRecords:
    """Reads for one request of one tenant. It may block.

    The stored items that a request names count towards its size, which has the limit of a body.
    """

    def __init__(self, backend: Backend, tenant: str, size: int, most_bytes: int) -> None:
        self.backend, self.tenant = backend, tenant
        self.size = size
        self._most_bytes = most_bytes

    def read(self, key: str, start: int = 0, stop: int = -1) -> list[bytes]:
        return self.backend.read(self.tenant, [key], start, stop)[0]

    def check_size(self, field: str) -> None:
        if self.size > self._most_bytes:
            raise InvalidRequest(
                f"{field}: with its stored items, the request is over the limit of "
                f"{self._most_bytes:,} bytes. Start again from the items that matter.",
                field,
            )

    def resolved(self, items: list[Json], field: str, earlier: Iterable[Json]) -> list[Json]:
        """The items, with each reference replaced by the item that it names."""
        references = {
            i: (member(item, "id", str, place), place)
            for i, (item, place) in enumerate(placed(items, field))
            if is_reference(item)
        }
        known = {item["id"]: item for item in earlier} if references else {}
        items, waiting = list(items), list(references.items())
        for first in range(0, len(waiting), RECORDS_A_READ):
            some = waiting[first : first + RECORDS_A_READ]
            known |= self._find({name for _, (name, _) in some} - known.keys())
            for i, (name, place) in some:
                if name not in known:
                    raise NotStored.of("item", name, field, place)
                items[i] = known[name]
                self.size += len(encode_json(items[i]))
                self.check_size(field)
        return items

    def _find(self, names: set[str]) -> dict[str, Json]:
        homes = set(filter(None, map(home_of, names)))
        found: dict[str, Json] = {}
        for start, stop in {home[1:] for home in homes}:
            keys = [home.record for home in homes if home[1:] == (start, stop)]
            for parts in filter(None, self.backend.read(self.tenant, keys, start, stop)):
                if stop == TURN:
                    items = unpack(parts[0], Turn).output
                else:
                    items = unpack(parts[0]) if stop == INPUT else map(unpack, parts)
                found |= {item["id"]: item for item in items if item["id"] in names}
        return found
