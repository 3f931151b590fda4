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
from meshd.guard import tree
from meshd.guard.cgroups import open_items_cgroup
from meshd.guard.channel import GuardChannel
from meshd.guard.process_group import ProcessGroup, lower_session_priority

# How often memory is checked. Expiries are too, since `select` does not count time spent asleep.
_ROUND_SECONDS = 0.1


class Guard:
    def __init__(self, channel: GuardChannel, settings: dict[str, Any]) -> None:
        self._channel = channel
        self._settings = settings
        self._groups: dict[int, ProcessGroup] = {}
        # Runners that are dead, and not yet reported because processes below them are not.
        self._ending: dict[int, ProcessGroup] = {}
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
            self._report(cgroup=self._cgroup and str(self._cgroup.path))
            while True:
                channel = self._channel.fileno()
                writers = [channel] if self._channel.backlogged else []
                ready = select.select([channel, wake], writers, [], self._timeout())[0]
                self._channel.flush()
                for order in self._channel.receive() if channel in ready else ():
                    self._execute(order)
                    self._last_heard = time.monotonic()
                if wake in ready:
                    os.read(wake, 4096)
                if wake in ready or any(map(self._is_stuck, self._dying())):
                    self._reap()
                self._enforce_limits()
        except EOFError:
            pass
        finally:
            if self._cgroup:
                self._cgroup.set("cgroup.kill", 1)
            tree.kill_children(set())
            if self._cgroup:
                self._cgroup.remove()

    def _execute(self, order: dict[str, Any]) -> None:
        group = self._groups.get(order.get("id", 0))
        match order["do"]:
            case "spawn":
                self._spawn(order, order["descriptors"])
            case "alive" if self._settings["idle"]:
                # An item that calls setsid starts a session at normal priority.
                for pid in (pid for each in self._groups.values() for pid in each.pids):
                    lower_session_priority(pid)
            case "signal" if group:
                group.signal(order["signal"], runner=order["runner"])
            case "expire" if group:
                group.expires = math.inf if order["at"] is None else order["at"]
            case "exiting" if group:
                group.exit_by = min(group.exit_by, order["by"])
            case "freeze" if group:
                group.freeze(order["frozen"])
            case "watch" if group:
                group.watched_folder = order["folder"]
            case "limit" if group:
                group.limit_memory(order["memory"])

    def _spawn(self, order: dict[str, Any], descriptors: list[int]) -> None:
        cgroup, idle, user = None, self._settings["idle"], order["account"] and order["account"]["name"]
        try:
            cgroup = self._cgroup and self._cgroup.child(f"slot-{order['id']}")
            group = self._groups[order["id"]] = ProcessGroup(order, descriptors, cgroup, idle=idle)
        except (OSError, subprocess.SubprocessError) as error:
            if cgroup:
                cgroup.remove()
            fallback = f"it cannot be started as {user}" if user else "it cannot be started in its cgroup"
            why = error.strerror if isinstance(error, OSError) else fallback
            self._report(id=order["id"], error=f"{order['argv'][0]}: {why}")
        else:
            self._report(id=order["id"], pid=group.process.pid)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _reap(self) -> None:
        """Kills what dead runners have left, and reports each runner once that is gone or stuck."""
        for key, group in list(self._groups.items()):
            if (group.process.poll() is not None and not group.has_leftovers()) or self._is_stuck(group):
                self._ending[key] = self._groups.pop(key)
                group.kill_remains()
        exiting = {group.process.pid for group in self._groups.values() if group.exiting}
        orphans = tree.kill_orphans({group.process.pid for group in self._groups.values()}, exiting)
        self._stuck &= orphans
        if dying := orphans - self._stuck:
            if not any(map(self._is_stuck, self._ending.values())):
                return
            self._stuck = orphans
        while self._ending:
            key, group = self._ending.popitem()
            group.remove()
            ending = {"code": group.process.returncode, "verdict": group.verdict, "stuck": sorted(dying)}
            term, kill = map(group.writing.get, (signal.SIGTERM, signal.SIGKILL))
            writing = {"writing_at_term": term, "writing_at_kill": kill}
            self._report(id=key, peak_memory=group.peak_memory, **writing, **ending)

    def _dying(self) -> list[ProcessGroup]:
        groups = (*self._groups.values(), *self._ending.values())
        return [group for group in groups if group.dying_since < math.inf]

    def _is_stuck(self, group: ProcessGroup) -> bool:
        return bool(time.monotonic() >= group.dying_since + self._settings["stuck_seconds"])

    def _enforce_limits(self) -> None:
        # A machine that slept has a daemon that slept too, so this clock leaves sleep out.
        awake = time.monotonic()
        hung = awake - self._last_heard >= self._settings["hang_seconds"]
        if new_round := awake >= self._next_round:
            self._next_round = awake + _ROUND_SECONDS
        for group in self._alive():
            if hung or group.deadline <= now():
                group.kill("expired")
            elif new_round and group.watched_memory and tree.memory_over(group.pids, group.watched_memory):
                group.kill("memory")

    def _timeout(self) -> float | None:
        living = self._alive()
        if self._dying() or any(group.watched_memory or group.deadline < math.inf for group in living):
            return _ROUND_SECONDS
        hangs_at = self._last_heard + self._settings["hang_seconds"]
        return max(0, hangs_at - time.monotonic()) if living else None

    def _alive(self) -> list[ProcessGroup]:
        return [group for group in self._groups.values() if not group.verdict]

    def _report(self, **message: object) -> None:
        self._channel.send(message)


if __name__ == "__main__":
    Guard(GuardChannel(socket.socket(fileno=int(sys.argv[1]))), json.loads(sys.argv[2])).serve()
