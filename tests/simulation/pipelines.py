"""A pipeline, whose user steers it, mends what fails and retries any one stage, until its last is done."""

from dataclasses import replace

from meshd.leader.events import Submit
from meshd_protocol import api
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.job import JobState
from tests.simulation.scripts import random_script
from tests.simulation.violation import require

_MAX_RETRIES = 6


class Pipeline:
    def __init__(self, world) -> None:
        self.finished = True
        self._world = world
        self._names: list[str] = []
        self._ids: list[int] = []
        self._retries = self._steering = 0

    def start(self, hosts: list) -> None:
        self.finished, self._hosts = False, hosts
        self._length, self._count = self._world.random.randint(2, 4), self._world.random.randint(1, 8)
        self._submit_next()

    def item_started(self, job, item: int) -> None:
        if job.earlier_stage:
            name = self._names[self._names.index(job.name) - 1].encode()
            batches = [each for each in self._world.store.results.messages.values() if each.body == name]
            for needed in [item] if job.after_each else range(self._count):
                succeeded = any(needed in each.items - each.failed for each in batches)
                require(succeeded, 26, f"item {item} of {job.name} started before item {needed} was ready")

    def _submit_next(self) -> None:
        world, name = self._world, f"stage{len(self._ids)}"
        script = random_script(world.random, name, self._hosts, set())
        fields = {"name": name, "idempotency_key": name, "scratch": True, "program": script.document.program}
        fields |= {"attempts": script.document.attempts, "max_parallel": script.document.max_parallel}
        gathers = len(self._ids) == self._length - 1 and world.random.random() < 0.4
        fields |= (
            {"gather" if gathers else "after_each": self._ids[-1]} if self._ids else {"count": self._count}
        )
        document = type(script.document).model_validate(fields)
        world.client.scripts[name] = replace(script, document=document, seconds=min(script.seconds, 1.5))
        self._names.append(name)
        self._ask(Submit(document.packed()), self._submitted)

    def _submitted(self, answer: dict) -> None:
        self._ids.append(answer["job"])
        then = self._submit_next if len(self._ids) < self._length else self._look
        self._world.clock.after(self._world.random.choice((0, 0.1, 3)), then)

    def _look(self) -> None:
        random = self._world.random
        name = self._names[-1] if random.random() < 0.6 else random.choice(self._names)
        self._ask(api.FindRequest(name=name), self._seen)

    def _seen(self, status: dict) -> None:
        world, job, random = self._world, status["id"], self._world.random
        if status["name"] == self._names[-1] and status["state"] is JobState.DONE:
            world.seen["pipelines done"] += 1
            self.finished = True
        elif status["state"].final and status["state"] is not JobState.DONE:
            self._retry(last=status["name"] == self._names[-1])
        elif status["held"]:
            self._ask(api.ReleaseRequest(job=job), self._look_later)
        elif not self._retries and self._steering < 3 and status["total"]:
            self._steering += 1
            choices = api.HoldRequest(job=job), api.CancelRequest(job=job, index=0)
            self._ask(random.choice((*choices, api.UpdateRequest(job=job, max_parallel=1))), self._look_later)
        else:
            self._look_later()

    def _retry(self, *, last: bool) -> None:
        world = self._world
        self._retries += last
        if self._retries > _MAX_RETRIES:
            require("defects" in world.faults.kinds, 26, "retries do not bring the pipeline to its end")
            self.finished = True
            return
        for name in self._names:
            world.client.scripts[name] = replace(world.client.scripts[name], hopeless=set(), flaky=set())
        job = self._ids[-1] if last and self._retries % 2 == 0 else world.random.choice(self._ids)
        self._ask(api.RetryRequest(job=job, options={"idempotency_key": world.token()}), self._retried)

    def _retried(self, answer: dict) -> None:
        self._world.seen["stages carried"] += len(answer.get("stages", ()))
        self._look_later()

    def _look_later(self, _: object = None) -> None:
        self._world.clock.after(self._world.random.uniform(0.05, 1.5), self._look)

    def _ask(self, request, then) -> None:
        def answered(answer: dict | MeshdError) -> None:
            if not isinstance(answer, MeshdError):
                then(answer)
            elif answer.code == ErrorCode.UNAVAILABLE:
                self._world.clock.after(0.5, self._ask, request, then)
            else:
                require(answer.code == ErrorCode.NOT_FINAL, 26, f"{request} was refused: {answer}")
                then({})

        self._world.client.ask(request, answered)
