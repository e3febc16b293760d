"""Disaggregated prefill: which role a group needs, and its handoff from prefill to decode."""

from llm_gateway.fleet.link import WorkerLink
from llm_gateway.fleet.request_group import RequestGroup
from llm_gateway.fleet.router import cached_tokens

PREFILLED = "its prefill is done"


def uncached_tokens(group: RequestGroup, links: list[WorkerLink]) -> int:
    """Count the prompt tokens that no worker has cached. What one has is in the store too."""
    prompts = {id(request.prompt): request for request in group.requests}.values()
    return sum(len(request.prompt) - cached_tokens(links, request) for request in prompts)


def with_needed_role(
    group: RequestGroup, links: list[WorkerLink], threshold: int
) -> list[WorkerLink]:
    """Pick the workers of the role that a group needs. If it has none, the others do its part."""
    wants_prefill = group.uncached >= threshold and not any(group.outputs)
    return [link for link in links if (link.role == "prefill") == wants_prefill] or links


def will_hand_off(group: RequestGroup, link: WorkerLink, links: list[WorkerLink]) -> bool:
    return (
        link.role == "prefill"
        and not any(group.outputs)
        and any(link.role != "prefill" for link in links)
    )


def hand_off_to_decode(group: RequestGroup, links: list[WorkerLink]) -> None:
    """Take a group off its prefill worker, if another worker can use the KV."""
    assert group.link is not None
    alike = [link for link in links if link.worker_load.fingerprint == group.fingerprint]
    if group.open and any(link.role != "prefill" for link in alike):
        group.link.abort(group, group.open)
        group.lose(PREFILLED, None)
        group.kv_is_coming = True
