"""Keeps probing this machine's devices, and tells the member what it finds."""

from collections.abc import Callable, Collection
from pathlib import Path

from meshd.devices.settings import DeviceSettings
from meshd.devices.survey import Survey
from meshd.logs import Logger


class DeviceWatch:
    def __init__(
        self,
        settings: DeviceSettings,
        host_root: Path,
        log: Logger,
        own_pids: Callable[[], Collection[int]],
        tell: Callable[[Survey], None],
    ) -> None:
        self._tell = tell

    async def run(self) -> None:
        self._tell(Survey())
