"""How a run fails. docs/guarantees.md tells what the invariants mean for users."""

INVARIANTS = {
    1: "an acknowledged job is never lost, and ends in one final state",
    2: "the first success in stream order counts, for every reader",
    3: "an item is held until its result is stored, and is not leased again after a success",
    4: "one epoch has one leader",
    5: "leases are adopted and repaired, not repeated",
    6: "a member has the last word on its own machine",
    7: "only a member's own silence loses it",
    8: "deadlines do not depend on any one clock",
    9: "an item is charged only when it started and failed",
    10: "a no_overlap item never runs in two places",
    11: "no process outlives its lease",
    12: "a name has one holder",
    13: "nothing grows without bound",
    14: "a snapshot and a replay give the live ledger",
    15: "a new job never inherits an old job's results",
    16: "once the faults stop, every job ends and every service is whole again",
    17: "claims cover an item's needs, and never exceed a member or a device",
    18: "a gang's parts start once, apart, and only when all have held their claims",
    19: "a replica has one endpoint",
    20: "a job starts only after the jobs that it follows",
    21: "what a job needs is in the store from its admission until it is forgotten",
    22: "a retry keeps the successes of the job before it",
    23: "nobody is granted more than their limits",
    24: "only a preemptible item is preempted",
    25: "an appended item is added once, with its own input",
    26: "an item follows its earlier stage, and a retry carries it through the later ones",
}


class ViolationError(AssertionError):
    def __init__(self, invariant: int, detail: str) -> None:
        super().__init__(f"broken: {INVARIANTS[invariant]}: {detail}")
        self.invariant = invariant


def require(holds: object, invariant: int, detail: str) -> None:
    if not holds:
        raise ViolationError(invariant, detail)
