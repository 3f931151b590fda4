"""Who is in the fleet: heartbeats, restarts, rivals for a name, and silence."""

import math

from meshd.base.effects import Publish
from meshd.leader.books import Member
from meshd.leader.events import StepDown
from meshd.leader.jobs import gangs
from meshd.leader.leasing import leases
from meshd.leader.members import selection
from meshd.leader.members.deferral import Deferral
from meshd.leader.members.loss import lose, stop_awaiting
from meshd.leader.term import Term
from meshd.leader.timers import Alarm
from meshd_protocol.journal import Evicted, Hosting, Joined
from meshd_protocol.messages import Busy, Heartbeat, Incarnation, Inventory, Orders, Perf


class Roster:
    def __init__(self, term: Term, silent_for: float) -> None:
        """`silent_for` is how long the last leader had been silent when this one campaigned."""
        self._term = term
        self._last_echo = term.now
        self._listening_since = -math.inf
        self.deferral = Deferral(term, self._reconcile)
        for name, record in sorted(term.ledger.members.items(), key=lambda each: each[1].hosting is None):
            member = term.members[name] = Member(record, heard=term.now)
            if record.up:
                term.listening[name] = member
                if record.hosting is None or record.incarnation == term.setting.me:
                    term.awaited.add(name)
                else:
                    member.heard -= silent_for
            selection.refresh(term, member)

    def heartbeat(self, heartbeat: Heartbeat) -> None:
        term = self._term
        if heartbeat.epoch != term.epoch:
            self._introduce(heartbeat)
            return
        member = self._sender(heartbeat)
        if member is None:
            return
        if member.heartbeat and _others_let_go(member.heartbeat, heartbeat):
            term.freed_members.add(member.name)
        member.heard, member.heartbeat, member.availability = term.now, heartbeat, heartbeat.availability
        term.listening[member.name] = member
        term.listening.move_to_end(member.name)
        self._hear_news(member, heartbeat)
        term.transferring.pop(member.name, None)
        if heartbeat.transfers:
            term.transferring[member.name] = member
        if member.inventory is None or member.inventory.digest != heartbeat.inventory:
            term.draft(member).resend_inventory = True
        if heartbeat.serial < member.serial_at_last_beat:
            # Orders were lost. Later ones let the next heartbeat prove that their grants never came.
            term.draft(member)
        member.serial_at_last_beat = member.serial
        self.deferral.add(member, heartbeat)
        selection.refresh(term, member)

    def report(self, message: Busy | Inventory | Perf) -> None:
        member = self._term.members.get(message.member.name)
        if member is None or member.record.incarnation != message.member:
            return
        if isinstance(message, Busy):
            member.availability = message.availability
        elif isinstance(message, Inventory):
            member.inventory = message
        else:
            member.item_seconds = message.item_seconds
        selection.refresh(self._term, member)

    def echo(self, sent: float) -> None:
        """The bus returned a beacon, so it would have delivered any heartbeat sent before that."""
        term, timings = self._term, self._term.setting.timings
        if term.now - self._last_echo > timings.deaf_after:
            self._listening_since = term.now
        self._last_echo = term.now
        silent = []
        for member in term.listening.values():
            if sent - max(member.heard, self._listening_since) < timings.lost_after:
                break
            silent.append(member)
        for member in silent:
            if not member.deferred:
                lose(self._term, member, "member lost")

    def _hear_news(self, member: Member, heartbeat: Heartbeat) -> None:
        """Before the heartbeat gives the items back, so that their next grant has the new count."""
        heard = member.news
        numbers = [each.number for news in (heartbeat.refusals, heartbeat.evictions) for each in news]
        if any(numbers):
            member.news = max(heard, *numbers)
            self._term.draft(member)
        for eviction in (each for each in heartbeat.evictions if not 0 < each.number <= heard):
            job = self._term.open_job(eviction.job, eviction.token)
            if job and eviction.gang:
                gangs.hear_eviction(self._term, job, eviction.gang, heartbeat.member.name)
            elif job and not job.record.outcome and (items := eviction.items & job.record.unsettled):
                self._term.record(Evicted(job=job.id, member=heartbeat.member.name, items=items))

    def _introduce(self, heartbeat: Heartbeat) -> None:
        term = self._term
        if heartbeat.epoch and heartbeat.epoch.number >= term.epoch.number:
            # Members never go back to a lower epoch. If the journal is still ours, it was rolled back.
            term.writer.confirm()
            term.emit(StepDown("a member follows an epoch that the journal lacks", heartbeat.epoch.number))
        else:
            self._tell(heartbeat.member)

    def _tell(self, to: Incarnation, *, name_taken: bool = False) -> None:
        orders = Orders(epoch=self._term.epoch, to=to, serial=0, name_taken=name_taken)
        self._term.emit(Publish(self._term.setting.subjects.member("lease", to.name), orders))

    def _sender(self, heartbeat: Heartbeat) -> Member | None:
        """The member that this heartbeat speaks for. None if it is stale or a rival's."""
        sender = heartbeat.member
        member = self._term.members.get(sender.name)
        if member and member.record.incarnation == sender:
            if member.heartbeat and heartbeat.beat <= member.heartbeat.beat:
                return None
            if member.record.up:
                return member
        elif member and member.record.up:
            holder = member.record.incarnation
            if holder.id != sender.id or holder.start > sender.start:
                self._contest(member, sender)
                return None
            if member.deferred:
                return None
            lose(self._term, member, "member restarted")
        if heartbeat.leaving and not heartbeat.leases:
            return None
        return self._join(sender)

    def _contest(self, member: Member, rival: Incarnation) -> None:
        """The holder of a name may just have died. The rival is refused only once it is seen to live."""
        if member.rival is None or member.rival[0] != rival:
            member.rival = rival, self._term.now
        elif member.heard > member.rival[1] + self._term.setting.timings.heartbeat / 2:
            member.rival = None
            self._term.log("warning", "refused a second daemon under this name", member=member.name)
            self._tell(rival, name_taken=True)

    def _join(self, incarnation: Incarnation) -> Member:
        term, name = self._term, incarnation.name
        member = term.members.get(name)
        if member and member.record.incarnation != incarnation:
            member.kept = [lease for lease in member.kept if lease.items]
            for lease in member.kept:
                # A daemon gets its state directory only when the last one's items are dead.
                if lease.holder.id == incarnation.id and lease.holder.start < incarnation.start:
                    leases.release(term, lease)
            member.inventory, member.item_seconds, member.checked, member.news = None, {}, None, 0
        term.record(Joined(member=incarnation))
        term.log("info", "member joined", member=name)
        if member is not None:
            # While it was away, it may have held results of jobs that have been forgotten since.
            term.timers.set(term.now + term.setting.timings.lease, Alarm.SURVEY)
        if member is None:
            member = term.members[name] = Member(term.ledger.members[name], term.now)
        return member

    def _reconcile(self, member: Member, heartbeat: Heartbeat) -> None:
        term = self._term
        first = member.reconciled is None
        leases.reconcile(term, member, heartbeat)
        if member.record.incarnation == term.setting.me:
            # Only now is it known what the leader's own member brought from earlier epochs.
            term.hosting_grew |= first
        elif member.record.hosting is not None:
            term.record(Hosting(member=member.name))
        if heartbeat.leaving and not heartbeat.leases:
            lose(self._term, member, "member left", clean=True)
        elif first:
            selection.refresh(term, member)
        stop_awaiting(term, member)


def _others_let_go(before: Heartbeat, now: Heartbeat) -> bool:
    """Whether other people's processes have given up memory on a device."""
    return any(
        (load.others_memory or 0) < (before.device_loads.get(key, load).others_memory or 0)
        for key, load in now.device_loads.items()
    )
