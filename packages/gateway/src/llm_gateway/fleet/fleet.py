"""The set of workers, and the choice of one for a request."""

from llm_gateway.fleet.link import WorkerLink
from llm_proto.errors import Unavailable


class Fleet:
    def __init__(self) -> None:
        self.links: list[WorkerLink] = []

    @property
    def ready(self) -> bool:
        return any(link.welcome for link in self.links)

    def choose(self) -> WorkerLink:
        """The connected worker with the fewest of this gateway's requests."""
        if not self.ready:
            raise Unavailable("No worker is ready. The model may still be loading.")
        return min((link for link in self.links if link.welcome), key=lambda link: link.load)

    async def reset_prefix_cache(self) -> None:
        self.choose()
        for inbox in [link.reset_prefix_cache() for link in self.links if link.welcome]:
            await inbox.until_accepted()

    def close(self, reason: str) -> None:
        for link in self.links:
            link.disconnect(reason)
        self.links.clear()
