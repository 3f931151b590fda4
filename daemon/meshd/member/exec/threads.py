"""The variables that keep numerical libraries to the CPUs that an item has claimed."""

import math
from collections.abc import Mapping

# Left unset, these would follow `OMP_NUM_THREADS`.
_AFTER_OPENMP = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "NUMEXPR_NUM_THREADS")
_OTHERS = (
    *("OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "NUMBA_NUM_THREADS", "RAYON_NUM_THREADS"),
    *("POLARS_MAX_THREADS", "JULIA_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "LOKY_MAX_CPU_COUNT"),
)


def thread_variables(millicpus: int, given: Mapping[str, str]) -> dict[str, str]:
    """Defaults, which the `given` variables are laid over."""
    claimed = str(math.ceil(millicpus / 1000))
    openmp = given.get("OMP_NUM_THREADS", "").partition(",")[0] or claimed
    return dict.fromkeys(_OTHERS, claimed) | dict.fromkeys(_AFTER_OPENMP, openmp)
