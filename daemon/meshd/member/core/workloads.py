"""How the member treats each kind of workload: batch items, services, models and gangs.

Shared code reads a field of `WorkloadRules`, and does not ask what kind a job is. A new kind gets a branch
in `rules_for`. If it needs variables, a command or a readiness probe, those go in `exec/workloads.py`.
"""

from typing import NamedTuple

from meshd_protocol.job import JobDocument
from meshd_protocol.resources import Part


class WorkloadRules(NamedTuple):
    """The defaults are a batch item's."""

    # The owner's policy may freeze it. Otherwise it is evicted, since its peers or clients would hang.
    freezable: bool = True
    # It runs until it is stopped. So its speed is not measured, and only the tail of its output is kept.
    endless: bool = False
    # It may run again after it has succeeded, so its checkpoint is always saved.
    reruns: bool = False
    # It takes requests on its port, and is reported ready once that answers.
    endpoint: bool = False
    # The leader's placement says what the member gives it, and a serving engine runs it.
    placed: bool = False
    # It has a slot to itself, and stopping it restarts its peers.
    has_peers: bool = False
    # Its record and its collected files can be the item's, and it can tell whether the item has advanced.
    primary: bool = True


_BATCH = WorkloadRules()


def rules_for(job: JobDocument, part: Part | None) -> WorkloadRules:
    """The kinds combine: a model that spans members is also a service and a gang."""
    rules = _BATCH
    if job.service:
        rules = rules._replace(freezable=False, endless=True, reruns=True, endpoint=True)
    if job.model:
        rules = rules._replace(placed=True)
    if part:
        # A part that succeeds runs again if another fails.
        rules = rules._replace(freezable=False, reruns=True, has_peers=True)
    if part and part.rank:
        # Its port is for its peers alone, and often only rank 0 saves a checkpoint.
        rules = rules._replace(endpoint=False, primary=False)
    return rules
