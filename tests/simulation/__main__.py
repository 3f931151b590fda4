"""`python -m tests.simulation --seeds N [--first K] [--having KIND] [--jobs J] [--trace]`"""

import argparse
import itertools
import sys
import time
import traceback
from collections import Counter
from multiprocessing import Pool

from pydantic import BaseModel

from tests.simulation.world import World


def _shown(value: object) -> str:
    if isinstance(value, BaseModel):
        fields = {key: each for key, each in value if each and key in value.model_fields_set}
    elif hasattr(value, "__dataclass_fields__"):
        fields = vars(value)
    elif isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    elif isinstance(value, set | frozenset):
        return _shown(sorted(value))
    elif callable(value) or type(value).__repr__ is object.__repr__:
        # Its address differs from one process to the next.
        return type(value).__name__
    else:
        return f"<{len(value)} bytes>" if isinstance(value, bytes) else str(value)
    shown = (f"{key}={_shown(each)}" for key, each in fields.items() if key != "specs")
    return f"{type(value).__name__}({' '.join(shown)})"


def _trace(now: float, *what: object) -> None:
    print(f"{now:8.3f}", *map(_shown, what))


def _attempt(seed: int, tracer=None) -> Counter[str] | str:
    try:
        return World(seed, tracer=tracer).run()
    except Exception as error:
        return "".join(
            traceback.format_exception(error, limit=0 if isinstance(error, AssertionError) else -4)
        )


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tests.simulation", description="Simulates faulty fleets."
    )
    parser.add_argument("--seeds", type=int, default=100, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    kinds = World(0).faults.possible
    parser.add_argument(
        "--having", choices=kinds, metavar="KIND", help="only seeds with this fault or workload"
    )
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument("--trace", action="store_true", help="print every event and its effects")
    options = parser.parse_args()
    wanted = (
        seed for seed in itertools.count(options.first) if options.having in (None, *World(seed).faults.kinds)
    )
    seeds = list(itertools.islice(wanted, options.seeds))
    began, seen, failures = time.monotonic(), Counter(), 0
    with Pool(options.jobs) as pool:
        outcomes = (
            (_attempt(seed, _trace) for seed in seeds) if options.trace else pool.imap(_attempt, seeds, 5)
        )
        for done, outcome in enumerate(outcomes, 1):
            if isinstance(outcome, str):
                failures += 1
                print(outcome, flush=True)
            else:
                seen += outcome
            if done % 500 == 0:
                print(f"{done:,} seeds so far, {failures} failed", file=sys.stderr, flush=True)
    print(", ".join(f"{what} {count:,}" for what, count in sorted(seen.items())))
    print(f"{len(seeds):,} seeds, {failures} failed, in {time.monotonic() - began:.0f} s")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
