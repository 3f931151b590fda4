"""Gives each open job the workload of its kind. This is the one place that tells the kinds apart."""

from meshd.leader.state.entities import OpenJob
from meshd.leader.state.leader_state import LeaderState
from meshd.leader.workloads.base import Workload
from meshd.leader.workloads.batch import BatchWorkload
from meshd.leader.workloads.gang import GangWorkload
from meshd.leader.workloads.model import ModelWorkload
from meshd.leader.workloads.service import ServiceWorkload
from meshd.leader.workloads.stage import StageWorkload
from meshd_protocol.job import JobDocument


def kind_of(document: JobDocument) -> type[Workload]:
    if document.model:
        return ModelWorkload
    if document.service:
        return ServiceWorkload
    if document.after_each:
        return StageWorkload
    return BatchWorkload if document.gang == 1 else GangWorkload


class Workloads:
    def __init__(self, state: LeaderState) -> None:
        self._state = state
        self._by_job: dict[OpenJob, Workload] = {}

    def __getitem__(self, job: OpenJob) -> Workload:
        return self._by_job[job]

    def add(self, job: OpenJob) -> None:
        self._by_job[job] = kind_of(job.document)(self._state, job)

    def remove(self, job: OpenJob) -> None:
        self._by_job.pop(job).on_end()
