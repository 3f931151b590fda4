"""meshd runs jobs on the machines a team already owns. `Client` and `AsyncClient` are the Python API.

The names are loaded on first use: the guard process imports this package and has to stay small.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from meshd.client.async_client import AsyncClient
    from meshd.client.async_job import AsyncJob
    from meshd.client.blocking import Client, Job
    from meshd.client.connection import Patience
    from meshd.client.executor import BrokenFleetError, Executor
    from meshd.client.local_fleet import LocalFleet
    from meshd.client.pickling import Shared
    from meshd.client.results import ItemFailedError, JobFailedError, ResultPage
    from meshd_protocol.answers import FleetEvent, ItemStatus, JobPage, JobStatus, LogEntry, StoreUse
    from meshd_protocol.errors import MeshdError
    from meshd_protocol.fleet import MemberView
    from meshd_protocol.history import ItemPage, ItemRow, Span, UsageRow, UsageTable
    from meshd_protocol.job import JobState
    from meshd_protocol.people import PersonView

__all__ = [
    "AsyncClient",
    "AsyncJob",
    "BrokenFleetError",
    "Client",
    "Executor",
    "FleetEvent",
    "ItemFailedError",
    "ItemPage",
    "ItemRow",
    "ItemStatus",
    "Job",
    "JobFailedError",
    "JobPage",
    "JobState",
    "JobStatus",
    "LocalFleet",
    "LogEntry",
    "MemberView",
    "MeshdError",
    "Patience",
    "PersonView",
    "ResultPage",
    "Shared",
    "Span",
    "StoreUse",
    "UsageRow",
    "UsageTable",
]

_MODULES = {
    "meshd.client.async_client": ("AsyncClient",),
    "meshd.client.async_job": ("AsyncJob",),
    "meshd.client.blocking": ("Client", "Job"),
    "meshd.client.connection": ("Patience",),
    "meshd.client.local_fleet": ("LocalFleet",),
    "meshd.client.results": ("ItemFailedError", "JobFailedError", "ResultPage"),
    "meshd_protocol.answers": ("FleetEvent", "ItemStatus", "JobPage", "JobStatus", "LogEntry", "StoreUse"),
    "meshd.client.executor": ("BrokenFleetError", "Executor"),
    "meshd.client.pickling": ("Shared",),
    "meshd_protocol.people": ("PersonView",),
    "meshd_protocol.errors": ("MeshdError",),
    "meshd_protocol.fleet": ("MemberView",),
    "meshd_protocol.history": ("ItemPage", "ItemRow", "Span", "UsageRow", "UsageTable"),
    "meshd_protocol.job": ("JobState",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
