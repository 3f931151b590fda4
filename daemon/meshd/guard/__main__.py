"""The guard: `python -m meshd.guard CHANNEL_FD SETTINGS_JSON`.

It is the parent of every runner and a subreaper, and so is each runner. So a process of an item is
always below its runner while that lives, and becomes the guard's own child when the runner dies,
however it detached itself. Any child that is not a live runner is therefore killed, unless its runner
was asked to exit: what that leaves in its session has until the runner's deadline.

A killed process can be stuck in the kernel for good, as on a device that has hung. It will never run
again, so after a while its runner is reported dead all the same, and no other work waits for it.

It also holds the lock on the state directory, so a restarted daemon waits until the old items are dead.
"""

import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import time
from typing import Any

from meshd.base.clock import now
from meshd.guard import priority, tree
from meshd.guard.cell import Cell
from meshd.guard.cgroups import open_items_cgroup
from meshd.guard.connection import GuardChannel

# How often memory is checked. Expiries are too, since `select` does not count time spent asleep.
_ROUND_SECONDS = 0.1


class Guard:
    def __init__(self, channel: GuardChannel, settings: dict[str, Any]) -> None:
        self._channel = channel
        self._settings = settings
        self._cells: dict[int, Cell] = {}
        # Runners that are dead, and not yet reported because processes below them are not.
        self._ending: dict[int, Cell] = {}
        self._stuck: set[int] = set()
        self._last_heard = time.monotonic()
        self._next_round = 0.0
        self._cgroup = None
        if settings["cgroups"]:
            self._cgroup = open_items_cgroup(settings["member_id"], os.getppid(), idle=settings["idle"])

    def serve(self) -> None:
        wake, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        # A signal to the whole service must not take the guard before its daemon.
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        tree.become_subreaper()
        try:
            self._tell(cgroup=self._cgroup and str(self._cgroup.path))
            while True:
                channel = self._channel.fileno()
                writers = [channel] if self._channel.backlogged else []
                ready = select.select([channel, wake], writers, [], self._wait())[0]
                self._channel.flush()
                for order in self._channel.receive() if channel in ready else ():
                    self._obey(order)
                    self._last_heard = time.monotonic()
                if wake in ready:
                    os.read(wake, 4096)
                if wake in ready or any(map(self._overdue, self._doomed())):
                    self._reap()
                self._enforce()
        except EOFError:
            pass
        finally:
            if self._cgroup:
                self._cgroup.set("cgroup.kill", 1)
            tree.kill_children(set())
            if self._cgroup:
                self._cgroup.remove()

    def _obey(self, order: dict[str, Any]) -> None:
        cell = self._cells.get(order.get("id", 0))
        match order["do"]:
            case "spawn":
                self._spawn(order, order["descriptors"])
            case "alive" if self._settings["idle"]:
                # An item that calls setsid starts a session at normal priority.
                for pid in (pid for each in self._cells.values() for pid in each.pids):
                    priority.lower_session(pid)
            case "signal" if cell:
                cell.signal(order["signal"], runner=order["runner"])
            case "expire" if cell:
                cell.expires = math.inf if order["at"] is None else order["at"]
            case "exiting" if cell:
                cell.exit_by = min(cell.exit_by, order["by"])
            case "freeze" if cell:
                cell.freeze(order["frozen"])
            case "watch" if cell:
                cell.watched_folder = order["folder"]
            case "limit" if cell:
                cell.limit_memory(order["memory"])

    def _spawn(self, order: dict[str, Any], descriptors: list[int]) -> None:
        cgroup, idle, user = None, self._settings["idle"], self._settings["user"]
        try:
            cgroup = self._cgroup and self._cgroup.child(f"slot-{order['id']}")
            cell = self._cells[order["id"]] = Cell(order, descriptors, cgroup, idle=idle, user=user)
        except (OSError, subprocess.SubprocessError, KeyError) as error:
            if cgroup:
                cgroup.remove()
            confining = f"it cannot be started{f' as {user}' if user else ' in its cgroup'}"
            why = error.strerror if isinstance(error, OSError) else confining
            self._tell(id=order["id"], error=f"{order['argv'][0]}: {why}")
        else:
            self._tell(id=order["id"], pid=cell.process.pid)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _reap(self) -> None:
        for key, cell in list(self._cells.items()):
            if (cell.process.poll() is not None and not cell.leftovers()) or self._overdue(cell):
                self._ending[key] = self._cells.pop(key)
                cell.clear()
        strays = tree.kill_strays(
            {cell.process.pid for cell in self._cells.values()},
            {cell.process.pid for cell in self._cells.values() if cell.exiting},
        )
        self._stuck &= strays
        if dying := strays - self._stuck:
            if not any(map(self._overdue, self._ending.values())):
                return
            self._stuck = strays
        while self._ending:
            key, cell = self._ending.popitem()
            cell.remove()
            ending = {"code": cell.process.returncode, "verdict": cell.verdict, "stuck": sorted(dying)}
            term, kill = map(cell.writing.get, (signal.SIGTERM, signal.SIGKILL))
            self._tell(
                id=key, peak_memory=cell.peak_memory, writing_at_term=term, writing_at_kill=kill, **ending
            )

    def _doomed(self) -> list[Cell]:
        return [cell for cell in (*self._cells.values(), *self._ending.values()) if cell.doomed_at < math.inf]

    def _overdue(self, cell: Cell) -> bool:
        return bool(time.monotonic() >= cell.doomed_at + self._settings["stuck_seconds"])

    def _enforce(self) -> None:
        # A machine that slept has a daemon that slept too, so this clock leaves sleep out.
        awake = time.monotonic()
        hung = awake - self._last_heard >= self._settings["hang_seconds"]
        if new_round := awake >= self._next_round:
            self._next_round = awake + _ROUND_SECONDS
        for cell in self._living():
            if hung or cell.deadline <= now():
                cell.kill("expired")
            elif new_round and cell.watched_memory and tree.memory_over(cell.pids, cell.watched_memory):
                cell.kill("memory")

    def _wait(self) -> float | None:
        living = self._living()
        if self._doomed() or any(cell.watched_memory or cell.deadline < math.inf for cell in living):
            return _ROUND_SECONDS
        return (
            max(0, self._last_heard + self._settings["hang_seconds"] - time.monotonic()) if living else None
        )

    def _living(self) -> list[Cell]:
        return [cell for cell in self._cells.values() if not cell.verdict]

    def _tell(self, **news: object) -> None:
        self._channel.send(news)


if __name__ == "__main__":
    Guard(GuardChannel(socket.socket(fileno=int(sys.argv[1]))), json.loads(sys.argv[2])).serve()
