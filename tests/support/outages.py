"""An env whose simulator can go away for a while."""

import time
from pathlib import Path

from tests.support.faults import Probe


class Client(Probe):
    """Suffers `fault` in each step while its simulator is down, and in `connects_in` too."""

    def __init__(self, fault, connects_in):
        self._fault, self._phases = fault, ("step", connects_in)
        super().__init__(endless=True)

    def _enter(self, phase):
        if phase in self._phases and self.is_cut_off():
            self.suffer(self._fault)

    @staticmethod
    def cut_off(seconds):
        Path("outage.new").write_text(str(time.time() + seconds))
        Path("outage.new").replace("outage")

    @staticmethod
    def is_cut_off():
        return Path("outage").exists() and time.time() < float(Path("outage").read_text())
