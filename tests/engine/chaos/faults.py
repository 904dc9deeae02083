"""Strikes from a timer's signal handler, and so in the middle of whatever the run is doing."""

import collections
import contextlib
import os
import random
import signal
import subprocess
import sys
import traceback
from pathlib import Path

from tests.engine.chaos.envs import FUSED
from tests.support.faults import POISON
from tests.support.leaks import is_running

STEP_TIMEOUT = 0.25
SIGNALS = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM, "stop": signal.SIGSTOP}
SHARES = {
    "kill": 4, "terminate": 2, "stop": 1, "segfault": 2, "raise": 3, "interrupt": 4, "alarm": 4,
    "autoreset": 3, "restart": 2, "suspension": 1,
}  # fmt: skip
KINDS = [kind for kind, share in SHARES.items() for _ in range(share)]

SCHEDULER = f"""
import os, sys, time
from tests.support.jobs import suspended
for _ in sys.stdin:
    with suspended(os.getppid()):
        time.sleep({STEP_TIMEOUT} + 0.05)
    os.unlink("job suspension")
"""


class Alarm(TimeoutError):
    """What a trainer's own handler raises. As an OSError, it is easily caught by mistake."""


RAISED = {"interrupt": KeyboardInterrupt, "alarm": Alarm}


class Saboteur:
    def __init__(self, kinds, faults, seed, slow_restarts):
        self.counts = collections.Counter()
        self.poison = []
        """Fatal actions, for the next envs that are stepped."""
        self._kinds, self._left = kinds, faults
        self._plan, self._dice = random.Random(seed), random.Random(seed + 1)
        self._kind = self._plan.choice(kinds)
        self._pace = 0.3 if slow_restarts else 0.03  # About the time that a restart takes.
        # Only so many faults come with no progress between them, or all would land in one wait.
        self._burst = 3
        if set(kinds) <= RAISED.keys():
            self._pace, self._burst = 0.0005, 1
        self._progress = collections.deque(maxlen=self._burst)
        self._inside, self._raised = False, ""

    @contextlib.contextmanager
    def at_work(self, envs):
        self._envs = envs
        command = [sys.executable, "-c", SCHEDULER if "suspension" in self._kinds else ""]
        with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as self._scheduler:
            signal.signal(signal.SIGINT, lambda *_: self._raise(KeyboardInterrupt))
            signal.signal(signal.SIGALRM, self._strike)
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            try:
                yield
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
                envs.close()  # Forked workers hold the scheduler's pipe open.

    @property
    def done(self):
        return not (self._left or self.poison or any(Path().glob("* *")))

    def attempt(self, function, *args, **kwargs):
        """The result in a list, or an empty list if a signal handler raised."""
        self._raised = ""
        try:
            self._inside = True
            result = function(*args, **kwargs)
            self._inside = False
        except (KeyboardInterrupt, Alarm):
            return []
        finally:
            self._inside = False
        assert not self._raised, f"{function.__name__} swallowed an exception from\n{self._raised}"
        return [result]

    def _raise(self, kind):
        if self._inside:  # This test's own book-keeping is not made to survive that.
            self._inside = False
            self._raised = "".join(traceback.format_stack())
            self.counts["exceptions from handlers"] += 1
            raise kind

    def _strike(self, *_):
        kind, progress = self._kind, self.counts["transitions"]
        stalled = self._progress.count(progress) == self._burst
        if stalled or not self._begin(kind):
            signal.setitimer(signal.ITIMER_REAL, self._dice.uniform(1e-5, 2e-3))
            return
        self.counts[kind] += 1
        self._left -= 1
        self._progress.append(progress)
        self._kind = self._plan.choice(self._kinds)
        if self._left:  # Some come while the last one is still being dealt with.
            signal.setitimer(signal.ITIMER_REAL, 0.0002 + self._plan.expovariate(1 / self._pace))
        if kind == "interrupt":
            os.kill(os.getpid(), signal.SIGINT)
        elif kind == "alarm":
            self._raise(Alarm)

    def _begin(self, kind):
        """Whether this fault can strike now. All but the exceptions then have."""
        if kind in RAISED:
            return self._inside
        if kind in SIGNALS:
            return self._signal_a_worker(SIGNALS[kind])
        if kind in POISON:
            self.poison.append(POISON[kind])
            return True
        if kind == "suspension":
            return self._lay("job suspension") and self._scheduler.stdin.write(b"\n")
        fault = self._dice.choice(FUSED)
        if kind == "autoreset":
            return self._lay(f"autoreset {fault}")
        fuse = f"restart's {self._dice.choice(['construction', 'reset'])} {fault}"
        if not self._lay(fuse):
            return False
        self._signal_a_worker(signal.SIGKILL)  # If none lives, a restart is due anyway.
        return True

    def _lay(self, fuse):
        with contextlib.suppress(FileExistsError):
            Path(fuse).touch(exist_ok=False)
            return True
        return False

    def _signal_a_worker(self, number):
        """Whether there was a living one to signal."""
        workers = self._envs.workers
        for worker in self._dice.sample(workers, len(workers)):
            with contextlib.suppress(ProcessLookupError):
                if is_running(worker.pid):
                    os.kill(worker.pid, number)
                    return True
        return False
