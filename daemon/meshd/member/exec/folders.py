"""Tells the leader whether a person's items could run in a folder. A child tries it, under their account."""

import asyncio
import contextlib
import os
import sys
from asyncio.subprocess import DEVNULL, PIPE
from dataclasses import dataclass, field
from typing import Any

from meshd.bus.driver import Scope
from meshd.member.accounts import Accounts
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError
from meshd_protocol.messages import FolderAnswer, FolderQuestion, Incarnation
from meshd_protocol.subjects import Subjects

# A share that hangs holds its child. A question that is dropped is settled by the job's first lease.
_MAX_CHILDREN = 8
_PROBE = "import os, sys\ntry: os.chdir(sys.argv[1])\nexcept OSError as error: print(error.strerror)"


@dataclass(eq=False)
class FolderProbe:
    _scope: Scope
    _subjects: Subjects
    _me: Incarnation
    _accounts: Accounts
    _trying: set[FolderQuestion] = field(default_factory=set)

    def on_question(self, question: FolderQuestion) -> None:
        if question not in self._trying and len(self._trying) < _MAX_CHILDREN:
            self._trying.add(question)
            self._scope.start(self._answer(question))

    async def _answer(self, question: FolderQuestion) -> None:
        with contextlib.suppress(OSError, ValueError, MeshdError):
            cause = await self._try(question)
            why_not = f"{question.folder}: {cause} (the job's cwd)"[:500] if cause else None
            answer = FolderAnswer(member=self._me, question=question, why_not=why_not)
            self._scope.link.publish(self._subjects.member(answer.topic, self._me.name), codec.encode(answer))
        self._trying.remove(question)

    async def _try(self, question: FolderQuestion) -> str:
        ids: dict[str, Any] = {}
        if (account := await self._accounts.of(question.person)) and account.uid != os.geteuid():
            ids = {"user": account.uid, "group": account.gid, "extra_groups": account.groups}
        argv = sys.executable, "-I", "-S", "-c", _PROBE, question.folder
        child = await asyncio.create_subprocess_exec(
            *argv, stdin=DEVNULL, stdout=PIPE, env={}, cwd="/", **ids
        )
        return (await child.communicate())[0].decode().strip()
