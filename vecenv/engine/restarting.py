"""What becomes of a lost worker or Ray node: a replacement, or the end of the run."""

import copy
import functools

from vecenv.engine.ledger import Ledger
from vecenv.engine.options import Options
from vecenv.engine.reports import add_advice
from vecenv.errors import WorkerLost
from vecenv.shm.restarts import Allowance, Restart


class RestartPolicy:
    """Keeps an allowance of restarts for each of `count` workers or nodes."""

    def __init__(self, count: int, options: Options, ledger: Ledger) -> None:
        self._options, self._ledger = options, ledger
        self._allowances = [Allowance(options.restart_limit) for _ in range(count)]

    def grant(
        self, index: int, name: str, error: WorkerLost, steps: int, also: str = ""
    ) -> Restart:
        """Spend one restart, or end the run with `error` and advice.

        Args:
            index: Which worker or node was lost.
            name: What to call it in the advice.
            error: The report of the loss.
            steps: How many steps it had given each env since it started.
            also: More to advise, where restarts are not turned on.
        """
        if restart := self._allowances[index].spend(steps):
            return restart
        if self._options.on_failure == "restart":
            add_advice(error, f"{name} has used up max_restarts={self._options.restart_limit}.")
        else:
            add_advice(error, f'Pass on_failure="restart" to carry on{also}.')
        self._ledger.give_up(functools.partial(copy.copy, error))
