"""A look into the object store, as the bus's administrator has."""

from tests.fleet.harness import Fleet


def stored(fleet: Fleet, pattern: str = ">") -> dict[str, int]:
    """The number of messages on each subject, which is given without its prefix."""
    prefix = "meshd.store.object."
    with fleet.connect() as bus:
        state = bus.request("$JS.API.STREAM.INFO.meshd_OBJECTS", {"subjects_filter": prefix + pattern})[
            "state"
        ]
    return {subject.removeprefix(prefix): count for subject, count in state.get("subjects", {}).items()}


def overwrite(fleet: Fleet, subject: str, data: bytes) -> None:
    with fleet.connect() as bus:
        assert "seq" in bus.request(f"meshd.store.object.{subject}", data)
