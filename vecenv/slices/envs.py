"""The lives of a worker's envs: building, calling, rebuilding and closing them."""

from __future__ import annotations

import contextlib
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from vecenv.errors import Terminated, VecEnvError
from vecenv.pickling import Kept, Sealed, seal, unseal
from vecenv.shm.channel import ACTIVITY, BUILD, CALL, CLOSE, OPERATION_NAMES, RESET, activity
from vecenv.shm.failures import capture
from vecenv.shm.messages import Build, Call, Reply, Report
from vecenv.simulators import SIMULATORS
from vecenv.storage import recording


class Host:
    """Holds a slice's envs, by their index in the whole batch. Subclasses reset and step them."""

    kind = "plain"

    def __init__(
        self, ids: range, words: Any, job: Build, inherited: Sequence[Callable] | None, local: bool
    ) -> None:
        self.ids = ids
        self.envs: dict[int, Any] = {}
        self.runners: dict[int, Any] = {}
        """What to call `reset` and `step` on: the env, or its recorder."""
        self.changed: list[int] = []
        """The envs just built or started, which may own new files and processes."""
        self._reply: Reply | None = None
        self._words = words
        self._job = job
        self._inherited, self._local = inherited, local
        self._seal: Callable[[Any], Sealed] = Kept if local else seal
        self._restarts = job.restarts
        self._fresh_seeds: dict[int, int | None] = {}
        """For each rebuilt env, the seed of its first episode."""
        self._started: set[int] = set()
        self._owners: dict[int, int] = {}

    @property
    def reply(self) -> Reply:
        if self._reply is None:
            self._reply = Reply()
        return self._reply

    def take_reply(self) -> Reply | None:
        reply, self._reply = self._reply, None
        return reply

    def build(self) -> None:
        for env in self.ids:
            try:
                self._build(env)
                if not self._job.restarts:
                    self._refuse_a_shared_object(env)
            except Exception as error:
                if not self._job.restarts:
                    self.fail(env, BUILD, error)
                    return
                if not self._recover(env, BUILD, error):
                    return
        if not self._job.restarts:
            try:
                self.reply.report = self._seal(self._report())
            except Exception as error:
                self.fail(self.ids[0], BUILD, error)

    def _build(self, env: int) -> None:
        job = self._job
        self._words[ACTIVITY] = activity(BUILD, env)
        self.changed.append(env)
        if job.log_dir:
            recording.discard_log(job.log_dir, env)
        if self._inherited is not None:
            instance = self._inherited[env - self.ids.start]()
        else:  # Unpickled for each env, so that what a factory closes over is never shared.
            instance = pickle.loads(job.recipe.factories[env])()
        for simulator in SIMULATORS:
            simulator.after_construction(in_worker=not self._local)
        self._adopt(env, instance)
        settings = job.settings.setdefault(env, {})
        if job.log_dir:
            self.runners[env] = recording.Recorder(instance, env, job.log_dir, settings)
        for call in settings.values():
            function, arguments = unseal(call)
            function(instance, *arguments)
        if self._restarts:
            self._started.discard(env)
            self._fresh_seeds[env] = _derived_seed(job.seeds.get(env), self._restarts)

    def _adopt(self, env: int, instance: Any) -> None:
        if not all(
            hasattr(instance, name) for name in ("observation_space", "action_space", "step")
        ):
            raise TypeError(f"A factory must return a Gymnasium env; this one gave {instance!r}.")
        self.envs[env] = self.runners[env] = instance

    def _refuse_a_shared_object(self, env: int) -> None:
        instance = self.envs[env]
        owner = self._owners.setdefault(id(getattr(instance, "unwrapped", instance)), env)
        if owner != env:
            del self.envs[env]
            raise VecEnvError(
                f"The factories of env {owner} and env {env} returned the same object. Each must "
                "build a new env: `lambda: gym.make(...)`, not `lambda: env`."
            )

    def _report(self) -> Report:
        first = self.envs[self.ids.start]
        usual = (first.observation_space, first.action_space)
        spaces, names = {}, {}
        for env, instance in self.envs.items():
            pair = (instance.observation_space, instance.action_space)
            if instance is first or self._job.all_spaces or pair != usual:
                spaces[env] = pair
            inner = getattr(instance, "unwrapped", instance)
            spec = getattr(inner, "spec", None)
            names[env] = sys.intern(str(spec.id) if spec else type(inner).__name__)
        metadata = dict(getattr(first, "metadata", {}))
        return Report(spaces, metadata, getattr(first, "render_mode", None), names, self.kind)

    def call(self, message: Call) -> None:
        for env, call in message.calls.items():
            self._words[ACTIVITY] = activity(CALL, env)
            try:
                if env not in self.envs:
                    raise _unbuilt(env)
                if env in self._fresh_seeds and env not in self._started and not message.setting:
                    # Gymnasium refuses to render an env that was never reset.
                    self._started.add(env)
                    self.changed.append(env)
                    self.runners[env].reset(seed=self._fresh_seeds[env])
                if self._job.log_dir:
                    self.runners[env].note_call(call)
                function, arguments = unseal(call)
                self.reply.returns[env] = self._seal(function(self.envs[env], *arguments))
            except Exception as error:
                self.reply.failures.append(capture(env, "call", error, self._seal))
            else:
                if message.setting and self._job.max_restarts + bool(self._job.log_dir):
                    self._job.settings[env].pop(message.setting, None)
                    self._job.settings[env][message.setting] = call

    def fail(self, env: int, operation: int, error: BaseException, recovered: bool = False) -> None:
        job = self._job
        failure = capture(env, OPERATION_NAMES[operation], error, self._seal)
        if job.record_dir and job.log_dir:
            path = recording.save(job.record_dir, job.log_dir, job.recipe, env, str(failure))
            failure = failure._replace(recording=path)
        if recovered:
            self.reply.recovered.append((self._restarts, failure))
        else:
            self.reply.failures.append(failure)

    def _recover(self, env: int, operation: int, error: Exception) -> bool:
        """Rebuild an env that raised, if restarts are left. Otherwise report the error."""
        misuse = isinstance(error, gymnasium.error.ResetNeeded)
        while self._restarts < self._job.max_restarts and not misuse:
            self._restarts += 1
            self.fail(env, operation, error, recovered=True)
            self._discard(env)
            try:
                self._build(env)
            except Exception as again:
                self._discard(env)
                operation, error = BUILD, again
            else:
                return True
        self.fail(env, operation, error)
        return False

    def _discard(self, env: int) -> None:
        self._words[ACTIVITY] = activity(CLOSE, env)
        self.runners[env] = _Vacancy(self, env)
        with contextlib.suppress(Exception):
            self.envs.pop(env).close()

    def _build_and_reset(self, env: int, seed: int | None = None, **arguments: Any) -> Any:
        try:
            self._build(env)
        except Exception:
            self._discard(env)
            raise
        self._words[ACTIVITY] = activity(RESET, env)
        self._started.add(env)
        fresh = self._fresh_seeds.pop(env)
        return self.runners[env].reset(seed=fresh if seed is None else seed, **arguments)

    def close(self) -> None:
        """Close every env, even if SIGTERM has to break into one that hangs."""
        terminated = False
        while self.envs:
            env = next(iter(self.envs))
            try:
                self._words[ACTIVITY] = activity(CLOSE, env)
                self.envs.pop(env).close()
            except Terminated:
                terminated = True
            except Exception:
                print(f"vecenv: env {env} raised in close:", file=sys.stderr)
                traceback.print_exc()
        self.runners.clear()
        if terminated:
            raise Terminated

    def close_last(self, env: int | None) -> None:
        """Move an env that was stuck behind the healthy ones."""
        if env is not None and env in self.envs:
            self.envs[env] = self.envs.pop(env)


class _Vacancy:
    """The runner of an env whose rebuilding failed. A reset tries that again."""

    def __init__(self, host: Host, env: int) -> None:
        self._host, self._env = host, env

    def reset(self, **arguments: Any) -> Any:
        return self._host._build_and_reset(self._env, **arguments)

    def step(self, action: Any) -> Any:
        raise _unbuilt(self._env)


def _unbuilt(env: int) -> Exception:
    return gymnasium.error.ResetNeeded(f"env {env} could not be rebuilt. A reset tries again.")


def _derived_seed(seed: int | None, restart: int) -> int | None:
    if seed is None:
        return None
    return int(np.random.SeedSequence([seed, restart]).generate_state(1)[0] >> 1)
