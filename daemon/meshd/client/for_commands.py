"""What the commands need of a client beyond its public methods."""

from collections.abc import Iterator, Sequence
from typing import Any

from meshd.client import fetching, following
from meshd.client.async_client import Notify
from meshd.client.blocking import Client, Job
from meshd.client.local_fleet import LocalFleet
from meshd.client.pages import Page
from meshd_protocol.answers import FleetEvent, FleetEvents, JobPage, LogEntry, SizedModel, StoreUse
from meshd_protocol.limits import PAGE_ROWS
from meshd_protocol.models import M, validate
from meshd_protocol.placement import ModelSpec
from meshd_protocol.results import StoredOutput


def client_of(local: LocalFleet, notify: Notify) -> Client:
    """`Client.local()`, for a fleet that is starting already."""
    return Client._owning(local, notify)


def pages(job: Job, *, failed: bool = False, follow: bool = True) -> Iterator[Page]:
    """Results as they arrive, with outputs as bytes and the job's status beside them."""
    return job._thread.iterate(following.pages(job._job._link, failed=failed, follow=follow))


def save(job: Job, page: Page, target: fetching.Target) -> int:
    """`Job.fetch` for one page."""
    return job._thread.run(target.save(job._job._link, page))


def beginning_of(job: Job, stored: StoredOutput) -> Iterator[bytes]:
    return job._thread.iterate(following.beginning_of(job._job._link, stored))


def json_pieces(job: Job, index: int) -> Iterator[str]:
    return job._thread.iterate(following.json_pieces(job._job._link, index))


def live_logs(job: Job) -> Iterator[list[LogEntry]]:
    """A page comes every second, even if it is empty."""
    return job._thread.iterate(following.log_pages(job._job._link, follow=True))


def current_jobs(client: Client) -> JobPage:
    """One page, however many there are: running jobs first, then waiting ones, then the last to end."""
    return _ask(client, JobPage, "jobs", current=PAGE_ROWS)


def recent_events(client: Client) -> list[FleetEvent]:
    """What has happened lately under this leader, oldest first."""
    return _ask(client, FleetEvents, "events").events


def store_use(client: Client) -> StoreUse:
    return _ask(client, StoreUse, "store")


def sized(client: Client, model: ModelSpec, members: Sequence[str]) -> ModelSpec:
    """The model with its figures, from a member that has its files."""
    return _ask(
        client, SizedModel, "size", model=model.model_dump(exclude_defaults=True), members=members
    ).model


def _ask(client: Client, answer: type[M], verb: str, **request: Any) -> M:
    return validate(answer, client._thread.run(client._client._connection.call(verb, request)))
