"""Plays instances of an env in a child process, one call at a time, so that a crash has a place.

The child is an ordinary worker: it starts as clean as one, and nothing outlives it.
"""

import collections
import contextlib
import copy
import functools
import multiprocessing
import os
import pickle
import random
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import psutil
from gymnasium.vector import AutoresetMode

from vecenv.engine.sweep import GUARDIAN_MODULE, Leader, Sweep, markers_in
from vecenv.errors import WorkerCrashed
from vecenv.isolation.captures import Copies
from vecenv.isolation.randomness import Randomness
from vecenv.isolation.signs import Watch
from vecenv.pickling import dumps
from vecenv.simulators import SIMULATORS
from vecenv.slices.batched.stack import describe_path
from vecenv.slices.generators import Generators
from vecenv.slices.plain import make_env
from vecenv.system.clock import running_time
from vecenv.tools.checking.values import fingerprints, misfit
from vecenv.vector import AsyncVectorEnv

_GRACE_SECONDS = 2.0  # For an env's processes to end after its close().
_FRAME_EVERY = 10
_START_SECONDS = 120.0
# These last until their parent exits, by design.
_HELPERS = ("multiprocessing.resource_tracker", "multiprocessing.forkserver", GUARDIAN_MODULE)


class Event(NamedTuple):
    """One reset or step."""

    parts: dict[str, bytes]
    """Fingerprints of the results. Infos are left out, since they often hold times."""
    ended: bool
    misfit: str | None
    """What keeps the observation out of its space, if anything does."""


class Breakdown(Exception):
    """The env raised, crashed or hung. The message is a finding's detail."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message)
        self.remedy = remedy


class _Raised(NamedTuple):
    summary: str
    place: str


class Probe:
    """The parent's handle on one child process, which holds up to two instances of the env."""

    def __init__(self, envs: AsyncVectorEnv, timeout: float) -> None:
        self._envs, self._timeout = envs, timeout

    def add_instance(self) -> str | None:
        """Build one more instance, and return its simulator's advice on seeding, if any."""
        return self.do("construction", self._envs.workers[0].start_method == "fork")

    def do(self, operation: str, *arguments: object) -> Any:
        """Call a method of `_Stage`, or of the `_Player` whose number is the first argument.

        Raises:
            Breakdown: The env raised, crashed or hung.
        """
        try:
            self._envs.call_async("attempt", operation, *arguments)
            (result,) = self._envs.call_wait(self._timeout)
        except multiprocessing.TimeoutError:
            raise Breakdown(
                f"It hung in {operation}: no answer for {self._timeout:g} s.",
                "If it is only slow, allow the check a longer timeout. If not, run it with "
                'step_timeout=... and on_failure="restart".',
            ) from None
        except WorkerCrashed as error:
            what = f"died of {error.signal}" if error.signal else f"exited ({error.exit_code})"
            frames = [line for line in str(error).splitlines() if line.startswith("  File")]
            frames = [line for line in frames if __file__ not in line]
            raise Breakdown(
                "\n".join([f"Its process {what} in {operation}.", *frames[:4]]),
                'Run it with on_failure="restart" to carry on, and record_dir=... to replay it.',
            ) from None
        if isinstance(result, _Raised):
            raise Breakdown(
                f"It raised in {operation}: {result.summary}\n{result.place}",
                "Mend the env or its arguments; num_workers=0 lets a debugger in. It must accept "
                "every action of its action_space.",
            )
        return result


@contextlib.contextmanager
def probing(env_fn: Callable[[], gymnasium.Env], timeout: float) -> Iterator[Probe]:
    """Yield a probe in a new process, which ends with the `with` block."""
    stage = functools.partial(_Stage, env_fn)
    envs = AsyncVectorEnv([stage], affinity=None, start_timeout=_START_SECONDS)
    try:
        yield Probe(envs, timeout)
    finally:
        envs.close(timeout=0.5)


def for_real(env_fn: Callable[[], gymnasium.Env], timeout: float, **options: Any) -> AsyncVectorEnv:
    """An ordinary vector env of this one env, with the check's time limits."""
    options |= {"step_timeout": timeout, "start_timeout": _START_SECONDS, "affinity": None}
    return AsyncVectorEnv([env_fn], autoreset_mode=AutoresetMode.SAME_STEP, **options)


def step_for_real(env_fn: Callable[[], gymnasium.Env], steps: int, timeout: float) -> None:
    """Step the env in an ordinary vector env, to show that its results can leave a worker."""
    try:
        with for_real(env_fn, timeout) as envs:
            envs.reset(seed=0)
            envs.action_space.seed(0)
            for _ in range(steps):
                envs.step(envs.action_space.sample())
    except Exception as error:
        raise Breakdown(
            f"It runs alone, but not in a vector env. {type(error).__name__}: {error}",
            "Its spaces, observations and infos must be picklable, and its rewards numbers.",
        ) from None


class _Stage(gymnasium.Env):
    """The worker's one env, which only builds and plays the instances under test."""

    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, env_fn: Callable[[], gymnasium.Env]) -> None:
        self._env_fn = env_fn
        self._players: list[_Player] = []
        unseeded = Randomness(random.SystemRandom().getrandbits(31), {})
        self._generators = Generators(range(2), collections.defaultdict(int), unseeded)
        """Each instance's global generators, as in a worker. The script's seeds do not count."""
        self._watch = Watch()
        self._watch.intercept_calls()

    def attempt(self, operation: str, *arguments: Any) -> object:
        try:
            if operation in ("construction", "sign", "survey"):
                return getattr(self, operation)(*arguments)
            self._generators.enter(arguments[0])
            return getattr(self._players[arguments[0]], operation)(*arguments[1:])
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f'  File "{frame.filename}", line {frame.lineno} in {frame.name}'
            return _Raised(f"{type(error).__name__}: {error}", place)

    def construction(self, is_forked: bool) -> str | None:
        env_fn = self._env_fn
        with contextlib.suppress(Exception):  # As in a worker, each gets a factory of its own.
            env_fn = (
                Copies([env_fn], False).of(env_fn) if is_forked else pickle.loads(dumps(env_fn))
            )
        self._generators.enter(len(self._players))
        env = make_env(env_fn)
        for simulator in SIMULATORS:
            simulator.after_construction(in_worker=True)
        self._players.append(_Player(env))
        self._watch.add(env_fn, env)
        core = getattr(env, "unwrapped", env)
        return next(filter(None, (each.seeding_advice(core) for each in SIMULATORS)), None)

    def sign(self) -> str | None:
        """Why a vector env would give this env a process of its own, if it would."""
        self._watch.stop_intercepting()
        return self._watch.find_sign()

    def survey(self) -> list[str]:
        """The processes that descend from this one and stay, orphans and daemons too."""
        marker = markers_in(os.environ)[-1]
        sweep = Sweep({marker: Leader(os.getpid())}, psutil.Process().create_time())
        deadline = running_time() + _GRACE_SECONDS
        while (left := list(_commands(sweep.find()))) and running_time() < deadline:
            time.sleep(0.1)
        return left


def _commands(processes: list[psutil.Process]) -> Iterator[str]:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            command = " ".join(" ".join(process.cmdline()).split())
            if not any(helper in command for helper in _HELPERS):
                yield f"{command:.100}"


class _Player:
    """One instance of the env, played with seeded random actions."""

    def __init__(self, env: gymnasium.Env) -> None:
        self._env = env
        self._actions = copy.deepcopy(env.action_space)
        self._steps = 0

    def reset(self, seed: int | None) -> Event:
        if seed is not None:
            self._actions.seed(seed)
        self._steps = 0
        observation, _ = self._env.reset(seed=seed)
        return self._event(False, observation=observation)

    def step(self) -> Event:
        self._steps += 1
        observation, reward, terminated, truncated, _ = self._env.step(self._actions.sample())
        results = {"reward": reward, "terminated": terminated, "truncated": truncated}
        return self._event(bool(terminated or truncated), observation=observation, **results)

    def _event(self, ended: bool, **results: Any) -> Event:
        problem = misfit("observation", self._env.observation_space, results["observation"])
        parts = {k: v for name, value in results.items() for k, v in fingerprints(name, value)}
        draws = getattr(self._env, "render_mode", None) in ("rgb_array", "depth_array")
        if draws and self._steps % _FRAME_EVERY == 0:
            parts.update(fingerprints("the rendered frame", self._env.render()))
        return Event(parts, ended, problem)

    def path(self) -> str:
        return describe_path(self._env)

    def close(self) -> None:
        self._env.close()
