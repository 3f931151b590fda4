"""Decides which job each name of a model stands for. It is pure."""

from collections.abc import Iterable
from typing import NamedTuple

from meshd_protocol.answers import Endpoints


class ModelNames(NamedTuple):
    # Every name that leads to a job, and the one name that each job is listed under.
    jobs: dict[str, int]
    listed: dict[str, Endpoints]


def name_models(services: Iterable[Endpoints], me: str | None) -> ModelNames:
    """The caller's own latest job has a name first, and then the oldest shared one.

    So nobody gets another's prompts by taking the name of a model that is in use.
    """

    def rank(each: Endpoints) -> tuple[bool, bool, int]:
        own = each.own and each.user in (me, None)
        return not own, not (own or each.shared), -each.job if own else each.job

    models = sorted((each for each in services if each.model), key=rank)
    names = ModelNames({str(each.job): each.job for each in models}, {})
    for each in models:
        plain = [name for name in (each.name, each.model, each.path) if name]
        for name in (*plain, *(f"{each.user}/{name}" for name in plain[:1] if each.user)):
            names.jobs.setdefault(name, each.job)
        choices = (plain[0], f"{each.user}/{plain[0]}", str(each.job))
        names.listed[next(name for name in choices if names.jobs.get(name) == each.job)] = each
    return names
