"""Whatever happens to a tool's output, each figure is right or unknown, and a loss comes with a reason."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshd.member.devices.probes import mthreads
from meshd.member.devices.probes.ascend import AscendProbe
from meshd.member.devices.probes.base import ProbeError, ProbeHost
from meshd.member.devices.probes.reading import ProbeReading
from tests.hardware import tables
from tests.unit.protocol.seeded import seeded

CARDS = [3, 11, 12]
INFO = tables.npu_info(CARDS, processes={11: (4321, 20480)})
MAPPING = tables.npu_mapping(CARDS)
FIGURES = ("index", "memory", "memory_used", "utilization", "processes")


@dataclass(frozen=True)
class NpuHost(ProbeHost):
    """It answers without a process, since there are thousands of cases."""

    outputs: dict[str, str] = field(default_factory=dict)

    def run(self, tool: str, *arguments: str) -> str:
        return self.outputs[arguments[-1]]

    def find(self, tool: str, *also_in: str) -> None:
        return None


def ascend(info: str = INFO, mapping: str = MAPPING) -> ProbeReading:
    return AscendProbe(NpuHost(Path(), 1, outputs={"info": info, "-m": mapping})).read()


def check(read: Callable[[str], ProbeReading], whole: ProbeReading, damaged: str) -> None:
    truth = {sample.index: sample for sample in whole.samples}
    try:
        reading = read(damaged)
    except ProbeError:
        return
    assert len(reading.samples) == len(truth) or reading.note
    for sample in reading.samples:
        right = truth[sample.index]
        assert sample.physical == right.physical
        assert all(getattr(sample, name) in (None, getattr(right, name)) for name in FIGURES), damaged
        assert (sample.memory and sample.utilization is not None) or sample.warning
        assert not sample.fault


def cuts(text: str) -> Iterator[str]:
    return (text[:length] for length in range(len(text)))


OUTPUTS = [(ascend, INFO), (lambda text: ascend(mapping=text), MAPPING), (mthreads.parse, tables.MTHREADS)]
each_output = pytest.mark.parametrize(("read", "whole"), OUTPUTS, ids=["npu-smi", "mapping", "mthreads-gmi"])


@each_output
def test_output_may_be_cut_anywhere(read: Callable[[str], ProbeReading], whole: str):
    truth = read(whole)
    for damaged in cuts(whole):
        check(read, truth, damaged)


@each_output
@seeded
@given(start=st.integers(0, 10_000), noise=st.text("#?\x00\ufffd\x1b~x", min_size=1, max_size=90))
def test_noise_may_overwrite_any_stretch(
    read: Callable[[str], ProbeReading], whole: str, start: int, noise: str
):
    start %= len(whole)
    check(read, read(whole), whole[:start] + noise + whole[start + len(noise) :])


@pytest.mark.parametrize("read", [ascend, mthreads.parse])
@pytest.mark.parametrize(
    "text", ["", "dcmi module initialize failed. ret is -8005", "|" * 10**6, "1 " * 10**5], ids=len
)
def test_output_with_no_table_is_quoted_in_a_short_reason(read: Callable[[str], ProbeReading], text: str):
    with pytest.raises(ProbeError, match=r"printed no table.{,200}$"):
        read(text)
