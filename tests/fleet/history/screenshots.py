"""Every page of the dashboard, wide and narrow: `python -m tests.fleet.history.screenshots FOLDER`.

The members are real daemons on this machine. Their accelerators are made up.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.fleet.devices.lab import join
from tests.fleet.harness import Fleet, wait_until
from tests.fleet.history.browser import chromium, opened, start_dashboard
from tests.hardware.machine import Machine, card

SAMPLE = """echo "aligning $0"; sleep $((2 + $MESHD_INDEX % 4)); echo "$0: 98% mapped" | tee report.txt
case $0 in *7) echo "no index for $0" >&2; exit 1;; esac"""
SERVER = """import http.server as h, os
h.HTTPServer(("127.0.0.1", int(os.environ["MESHD_PORT"])), h.BaseHTTPRequestHandler).serve_forever()"""
SCREENS = {"wide": (1280, 800, "light"), "narrow": (390, 800, "dark")}


def busy(fleet: Fleet) -> dict[str, str]:
    for name, cards in (("gpu1", 4), ("ws1", 1), ("ws2", 0), ("ws3", 1), ("laptop", 0)):
        machine = Machine(fleet.folder / f"{name}.root")
        if cards:
            machine.nvidia(*(card(f"{name}-{number}") for number in range(cards)))
        join(fleet, name, machine, cpus=8 if cards > 1 else 3, election={"eligible": name == "gpu1"})
    fleet.wait_up(*fleet.daemons)
    fleet.wait(fleet.submit(function="math:isqrt", count=100_000, user="bob", name="warm-up"))
    fleet.submit(
        command=["sleep", "600"], count=3, needs={"gpus": 1}, user="bob", name="train", members=["gpu1"]
    )
    server = [sys.executable, "-c", SERVER]
    fleet.submit(command=server, replicas=2, user="ann", name="tensorboard", members=["gpu1", "ws3"])
    samples = [f"sample{number:03}" for number in range(400)]
    align = fleet.submit(
        command=["sh", "-c", SAMPLE, "{}"],
        inputs=samples,
        user="ann",
        name="align",
        collect=["*.txt"],
        attempts=2,
    )
    waiting = fleet.submit(command=["true"], needs={"gpus": 8}, user="bob", name="pretrain")
    wait_until(lambda: fleet.status(align)["succeeded"] > 12, "some samples")
    fleet.cli("pause", "--config", fleet.daemons["ws1"].config_file)
    fleet.daemons["laptop"].kill()
    wait_until(lambda: fleet.status(align)["failed"] > 2, "some failures")
    pages = {"fleet": "", "jobs": "jobs", "job": f"jobs/{align}", "waiting": f"jobs/{waiting}"}
    return pages | {"services": "services", "usage": "usage"}


if __name__ == "__main__":
    with TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet, chromium() as browser:
        pages, url = busy(fleet), start_dashboard(fleet)[1]
        for screen, (width, height, theme) in SCREENS.items():
            for name, path in pages.items():
                options = {"viewport": {"width": width, "height": height}, "color_scheme": theme}
                with opened(browser, f"{url}#/{path}", **options) as page:
                    time.sleep(1.5)
                    page.screenshot(path=Path(sys.argv[1], f"{name}-{screen}.png"), full_page=True)
