"""The member's offer to the leader, kept up to date as devices appear, break or go to the owner."""

from collections.abc import Mapping

from meshd.member.core.workloads import rules_for
from meshd.member.devices.survey import Survey
from meshd.scheduling.filter import RejectionCause, rejections
from meshd_protocol.fleet import Device, MemberView
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import DeviceLoad, Offer
from meshd_protocol.resources import Claim

_LOAD_FIELDS = tuple(DeviceLoad.model_fields)
# A model's placement says what each of its members gives, and its claim is checked in place of these.
_PLACED = {
    RejectionCause.BACKENDS,
    RejectionCause.CAPABILITY,
    RejectionCause.DEVICES,
    RejectionCause.CPUS,
    RejectionCause.MEMORY,
}


class LocalInventory:
    def __init__(self, name: str, offer: Offer) -> None:
        self.offer = offer
        self.loads: dict[str, DeviceLoad] = {}
        self._name = name
        self._configured_labels = offer.labels
        self._reserved: Mapping[str, str] = {}
        self._by_key = {each.key: each for each in offer.devices}
        self._seen = set(self._by_key)
        self.view = self._build_view()

    def update(self, survey: Survey) -> None:
        self.loads = {
            each.key: DeviceLoad(**{name: getattr(each, name) for name in _LOAD_FIELDS})
            for each in survey.devices
        }
        devices = [each.model_copy(update=dict.fromkeys(_LOAD_FIELDS)) for each in survey.devices]
        labels = survey.labels | self._configured_labels
        self.amend(devices=devices, labels=labels, device_errors=survey.errors)

    def amend(self, **facts: object) -> None:
        if any(getattr(self.offer, name) != value for name, value in facts.items()):
            # Not `model_copy`, which would keep the cached digest.
            self.offer = Offer(**{name: getattr(self.offer, name) for name in Offer.model_fields} | facts)
            self._by_key = {each.key: each for each in self.offer.devices}
            self._seen.update(self._by_key)
            self.view = self._build_view()

    def reserve_for_owner(self, devices: Mapping[str, str]) -> None:
        if devices != self._reserved:
            self._reserved = devices
            self.view = self._build_view()

    def accepts(self, job: JobDocument) -> bool:
        """Whether the job passes the scheduler's filter on this member."""
        waived = _PLACED if rules_for(job, None).placed else ()
        return all(each.cause in waived for each in rejections(job, self.view))

    def claimed(self, claim: Claim) -> tuple[Device, ...]:
        return tuple(self._by_key[each.key] for each in claim.devices)

    def why_broken(self, claimed: Device) -> str | None:
        found = self._by_key.get(claimed.key)
        if found is None or (found.uuid and claimed.uuid and found.uuid != claimed.uuid):
            return "it has vanished"
        return None if found.healthy else found.problem or "unhealthy"

    def why_reserved(self, claimed: Device) -> str | None:
        return self._reserved.get(claimed.key)

    def out_of_use(self, *, everything: bool) -> frozenset[str]:
        """The keys of the devices, present or vanished, that no runner should hold."""
        usable = {each.key for each in self.view.devices if each.healthy and not each.unavailable}
        return frozenset(self._seen if everything else self._seen - usable)

    def _build_view(self) -> MemberView:
        present = self.offer.devices
        devices = [each.model_copy(update={"unavailable": self.why_reserved(each)}) for each in present]
        shared = (Offer.model_fields.keys() & MemberView.model_fields.keys()) - {"devices"}
        return MemberView(name=self._name, devices=devices, **self.offer.model_dump(include=shared))
