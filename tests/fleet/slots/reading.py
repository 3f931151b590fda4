from tests.fleet.harness import Fleet, Json


def entries(fleet: Fleet, job: int, **which: object) -> list[Json]:
    """All that `logs` has so far."""
    found, page = [], {"cursor": None, "more": True}
    while page["more"]:
        page = fleet.api("logs", job=job, cursor=page["cursor"], **which)
        found += page["entries"]
    return found


def printed(fleet: Fleet, job: int, stream: str, **which: object) -> str:
    return "".join(entry.get(stream, "") for entry in entries(fleet, job, **which))


def runs(fleet: Fleet, job: int, index: int = 0) -> list[Json]:
    return fleet.api("status", job=job, index=index)["runs"]


def owner(fleet: Fleet, *words: str) -> None:
    fleet.cli(*words, "--config", fleet.daemons["a"].config_file)
