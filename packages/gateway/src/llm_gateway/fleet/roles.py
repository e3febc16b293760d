"""Prefill and decode apart: which role a job needs, and its move from one to the other."""

from llm_gateway.fleet.job import Job
from llm_gateway.fleet.link import WorkerLink
from llm_gateway.fleet.router import cached_tokens

PREFILLED = "its prefill is done"


def uncached_tokens(job: Job, links: list[WorkerLink]) -> int:
    """What any worker has cached is in the store too."""
    prompts = {id(request.prompt): request for request in job.requests}.values()
    return sum(len(request.prompt) - cached_tokens(links, request) for request in prompts)


def suited(job: Job, links: list[WorkerLink], threshold: int) -> list[WorkerLink]:
    """If a role has no worker, the others do its part."""
    wants_prefill = job.uncached >= threshold and not any(job.outputs)
    return [link for link in links if (link.role == "prefill") == wants_prefill] or links


def will_pass_on(job: Job, link: WorkerLink, links: list[WorkerLink]) -> bool:
    return (
        link.role == "prefill" and not any(job.outputs) and any(k.role != "prefill" for k in links)
    )


def pass_on(job: Job, links: list[WorkerLink]) -> None:
    """Takes it off its prefill worker, if another can use the KV."""
    assert job.link is not None
    alike = [link for link in links if link.standing.fingerprint == job.fingerprint]
    if job.open and any(link.role != "prefill" for link in alike):
        job.link.abort(job, job.open)
        job.lose(PREFILLED, None)
        job.kv_is_coming = True
