"""`nvidia_files.py NVIDIA-MODPROBE` loads NVIDIA's modules and makes their device files. Root runs it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

_CONTROL_MINOR = "255"


def make_files(modprobe: str, root: Path) -> None:
    # The cards are listed only once the module is loaded. With -u, it makes the files of nvidia_uvm alone.
    subprocess.run([modprobe, "-c", _CONTROL_MINOR])
    for card in sorted(root.glob("proc/driver/nvidia/gpus/*/information")):
        for minor in re.findall(r"^Device Minor:\s*([0-9]+)", card.read_text(), re.M):
            subprocess.run([modprobe, "-c", minor])
    subprocess.run([modprobe, "-u", "-c", "0"])
    if smi := shutil.which("nvidia-smi"):
        # This makes those of MIG slices.
        subprocess.run([smi, "-L"], stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    make_files(sys.argv[1], Path("/"))
