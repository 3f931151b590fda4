"""The daemon's own visibility variable. The vendors' management tools ignore it, so it is applied here."""

from meshd.member.devices.reading import Sample, whole_number


class Mask:
    """An entry is a number, or the start of a UUID. As in CUDA, the list ends at one that names nothing."""

    def __init__(self, text: str) -> None:
        self._entries = [entry.strip() for entry in text.split(",")]
        # An entry keeps its first meaning, so that a card that vanishes does not let in its neighbour.
        self._meant: dict[str, str] = {}

    def apply(self, samples: list[Sample]) -> list[Sample]:
        for entry in self._entries:
            if entry not in self._meant:
                if not (meant := _named(entry, samples)):
                    break
                self._meant[entry] = meant
        admitted = set(self._meant.values())
        return [sample for sample in samples if {sample.identity, sample.parent} & admitted]


def _named(entry: str, samples: list[Sample]) -> str | None:
    if (number := whole_number(entry)) is not None:
        found = [sample for sample in samples if sample.ordinal == number]
        # CUDA's number is a card's, with all of its slices.
        return (found[0].parent if len(found) > 1 else found[0].identity) if found else None
    named = {
        each.parent if each.parent and each.parent.startswith(entry) else each.identity
        for each in samples
        if any(uuid and uuid.startswith(entry) for uuid in (each.parent, each.uuid))
    }
    return named.pop() if entry and len(named) == 1 else None
