"""Made-up output of the vendors' tools, in their layouts."""

from collections.abc import Iterable, Mapping

_RULE, _DOUBLE = "+" + "-" * 78 + "+\n", "+" + "=" * 78 + "+\n"


def npu_info(
    cards: Iterable[int],
    health: Mapping[int, str] = {},
    processes: Mapping[int, tuple[int, int]] = {},
) -> str:
    """Cards of one chip and 32 GiB, of which the driver holds 2,900 MB. A process is a pid and its MB."""
    chips, users = "", ""
    for card in cards:
        pid, held = processes.get(card, (None, 0))
        chips += (
            f"| {card:<5} 910B4 | {health.get(card, 'OK'):<12} | 88.1   39   0    / 0           |\n"
            f"| 0  | 0000:{card + 16:02X}:00.0 | {75 if pid else 0}  0  / 0   {2900 + held:<5}/ 32768 |\n"
            + _DOUBLE
        )
        idle = f"| No running processes found in NPU {card}   |\n"
        users += (f"| {card}   0 | {pid} | python | {held} |\n" if pid else idle) + _DOUBLE
    return (
        f"{_RULE}| npu-smi 24.1.0     Version: 24.1.0 |\n{_RULE}"
        "| NPU   Name  | Health       | Power(W)  Temp(C)  Hugepages-Usage(page)    |\n"
        "| Chip        | Bus-Id       | AICore(%) Memory-Usage(MB) HBM-Usage(MB)    |\n"
        f"{_DOUBLE}{chips}{_RULE}"
        f"| NPU  Chip | Process id | Process name | Process memory(MB) |\n{_DOUBLE}{users}"
    )


def npu_mapping(cards: Iterable[int]) -> str:
    rows = (f"\t{card}  0  {logic}  Ascend 910B4\n\t{card}  1  -  Mcu\n" for logic, card in enumerate(cards))
    return "\tNPU ID  Chip ID  Chip Logic ID  Chip Name\n" + "".join(rows)


MTHREADS = """\
-----------------------------------------------------
    mthreads-gmi:2.0.0       Driver Version:3.0.0
-----------------------------------------------------
ID   Name         |PCIe              |%GPU  Mem
     Device Type  |Pcie Lane Width   |Temp  MPC Capable
+---------------------------------------------------+
0    MTT S4000    |00000000:08:00.0  |0%    4MiB(49152MiB)
     Physical     |16x(16x)          |41C   YES
+---------------------------------------------------+
1    MTT S4000    |00000000:09:00.0  |62%   20484MiB(49152MiB)
     Physical     |16x(16x)          |67C   YES
-----------------------------------------------------

-----------------------------------------------------
Processes:
ID   PID     Process name                  GPU Memory
                                                Usage
+---------------------------------------------------+
1    4321    python train.py                 20480MiB
-----------------------------------------------------
"""
