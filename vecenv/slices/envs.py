"""The lives of a slice's envs: building, resetting, calling, rebuilding and closing them."""

import contextlib
import sys
import traceback
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from vecenv.errors import Terminated, VecEnvError
from vecenv.pickling import Kept, Sealed, seal, unseal
from vecenv.shm.channel import ACTIVITY, BUILD, CALL, CLOSE, RESET, activity
from vecenv.shm.failures import capture
from vecenv.shm.messages import Call, Report
from vecenv.simulators import SIMULATORS
from vecenv.slices import rebuilding
from vecenv.slices.failures import FailureHandler
from vecenv.slices.protocol import Context
from vecenv.slices.replaying import Replayer
from vecenv.slices.settings import COPY_DATA, EARLIER_RESTARTS, is_a_call, note, noted
from vecenv.storage import log, origin
from vecenv.storage.attributes import layers_of


class Envs:
    """Holds envs by id. `make` calls a factory, and checks what it gives."""

    def __init__(self, context: Context, ids: range, make: Callable[[Callable], Any]) -> None:
        self.instances: dict[int, Any] = {}
        self.runners: dict[int, Any] = {}
        """What to call `reset` and `step` on: the env, or its recorder."""
        self.replayers: dict[int, Replayer] = {}
        self.origins: dict[int, origin.Origin] = {}
        self.copies: dict[int, Sealed] = {}
        """For a rebuild: the `Load` that each env was last given, or folded into."""
        self.changes = 0
        """Counts the envs that were added to `instances`, or taken out."""
        self.calls = 0
        """Counts the calls into the envs, any of which may have changed an env."""
        self._context, self._job, self._words = context, context.job, context.words
        self._ids, self._make, self._outbox = ids, make, context.outbox
        self._seal: Callable[[Any], Sealed] = seal if context.in_worker else Kept
        self._failures, self._generators = FailureHandler(context, self._seal), context.generators
        self.fresh_seeds: dict[int, int | None] = {}
        """For each rebuilt env, the seed of its first episode."""
        self._started: set[int] = set()

    def build(self, describe: Callable[[], Report]) -> None:
        """The first worker reports its envs, or its first failure. A replacement keeps trying."""
        owners: dict[int, int] = {}
        self._failures.pause(self._job.pause)
        for env in self._ids:
            try:
                self._build(env)
                self._refuse_a_shared_object(env, owners)
            except Exception as error:
                if not self._job.restarts:
                    self.fail(env, BUILD, error)
                    return
                if not self.recover(env, BUILD, error):
                    return
        if not self._job.restarts:
            try:
                self._outbox.open().report = self._seal(describe())
            except Exception as error:
                self.fail(self._ids[0], BUILD, error)

    def _build(self, env: int) -> None:
        job, factory = self._job, self._context.factories[env - self._ids.start]
        self._words[ACTIVITY] = activity(BUILD, env)
        self._generators.enter(env)
        if job.log_dir:
            log.discard(log.path_of(job.log_dir, env))
        instance = self._make(factory)
        self.instances[env] = self.runners[env] = instance
        self.changes += 1
        self._outbox.note_started(instance)
        for simulator in SIMULATORS:
            simulator.after_construction(self._context.in_worker)
        settings = job.settings.setdefault(env, {})
        if COPY_DATA in settings:
            self.copies[env] = settings.pop(COPY_DATA)
        callers = None if self._context.in_worker else vars(factory)["__wrapped__"]
        is_alone = len(self._ids) == 1 or env not in self.origins
        self.origins[env] = built = origin.of_an_env(layers_of(instance), callers)
        if job.checkpoints:
            self.replayers[env] = Replayer(instance, built, env, self._generators)
        if job.log_dir:
            start: Any = self.replayers[env].start if job.checkpoints else dict
            path, complain = log.path_of(job.log_dir, env), self._failures.disk_failed
            self.runners[env] = log.Recorder(instance, path, settings, start, complain)
        if settings:
            rebuilding.catch_up(env, instance, built, settings, self.copies, is_alone)
        if self._failures.restarts:
            self.start_afresh(env, self._restarts_of(env))

    def start_afresh(self, env: int, number: int) -> None:
        """Give the env's next episode a seed that is derived from its last, and this number."""
        self._started.discard(env)
        self.fresh_seeds[env] = _derived_seed(self._job.seeds.get(env), number)

    def _restarts_of(self, env: int) -> int:
        """Its worker's, counted on from those that a checkpoint told of."""
        return self._failures.restarts + (noted(self._job.settings[env], EARLIER_RESTARTS) or 0)

    def save_seeds(self, env: int) -> tuple[int | None, list[int | None], int]:
        fresh = [self.fresh_seeds[env]] if env in self.fresh_seeds else []
        return self._job.seeds.get(env), fresh, self._restarts_of(env)

    def load_seeds(
        self, env: int, seed: int | None, fresh: list[int | None], restarts: int
    ) -> None:
        self._job.seeds.pop(env, None)
        self.fresh_seeds.pop(env, None)
        if seed is not None:
            self._job.seeds[env] = seed
        if fresh:
            (self.fresh_seeds[env],) = fresh
            self._started.discard(env)
        if earlier := restarts - self._failures.restarts:
            self._job.settings[env][EARLIER_RESTARTS] = seal((note, (seal(earlier),)))
        else:
            self._job.settings[env].pop(EARLIER_RESTARTS, None)

    def instance(self, env: int) -> Any:
        if env not in self.instances:
            raise gymnasium.error.ResetNeeded(
                f"env {env} could not be rebuilt. A reset tries again."
            )
        return self.instances[env]

    def _refuse_a_shared_object(self, env: int, owners: dict[int, int]) -> None:
        instance = self.instances[env]
        owner = owners.setdefault(id(getattr(instance, "unwrapped", instance)), env)
        if owner != env:
            del self.instances[env]
            raise VecEnvError(
                f"The factories of env {owner} and env {env} returned the same object. Each must "
                "build a new env: `lambda: gym.make(...)`, not `lambda: env`."
            )

    def reset(self, env: int, **arguments: Any) -> Any:
        """A rebuilt env that is given no seed gets one derived from its last."""
        if arguments.get("seed") is not None:
            self._job.seeds[env] = arguments["seed"]
        if env not in self.instances:  # Its rebuilding failed.
            self._rebuild(env)
        if env in self.fresh_seeds:
            fresh = self.fresh_seeds.pop(env)
            if arguments.get("seed") is None:
                arguments["seed"] = fresh
        self._words[ACTIVITY] = activity(RESET, env)
        if arguments.get("seed") is not None:
            self._generators.seed(env, arguments["seed"])
        self._generators.enter(env)
        self._note_start(env)
        return self.runners[env].reset(**arguments)

    def _note_start(self, env: int) -> None:
        if env not in self._started:
            self._started.add(env)
            self._outbox.note_started(self.instances[env])

    def call(self, message: Call) -> None:
        self.calls += 1
        reply, job = self._outbox.open(), self._job
        for env, call in message.calls.items():
            self._words[ACTIVITY] = activity(CALL, env)
            self._generators.enter(env)
            try:
                instance = self.instance(env)
                only_sets = message.setting and not is_a_call(message.setting)
                if env in self.fresh_seeds and env not in self._started and not only_sets:
                    # Gymnasium refuses to render an env that was never reset.
                    self._note_start(env)
                    self.runners[env].reset(seed=self.fresh_seeds[env])
                if job.log_dir:
                    self.runners[env].note_call(call)
                function, arguments = unseal(call)
                reply.returns[env] = self._seal(function(instance, *arguments))
            except Exception as error:
                reply.failures.append(capture(env, "call", error, self._seal))
            else:
                if message.setting:
                    job.settings[env].pop(message.setting, None)
                    job.settings[env][message.setting] = call

    def fail(self, env: int, operation: int, error: BaseException) -> None:
        failure = self._failures.describe(env, operation, error, self.runners.get(env))
        self._outbox.open().failures.append(failure)

    def recover(self, env: int, operation: int, error: Exception) -> bool:
        """Rebuild an env that raised, if restarts are left. Otherwise report the error."""
        failures, misuse = self._failures, isinstance(error, gymnasium.error.ResetNeeded)
        while not misuse and (restart := failures.spend_restart(env)):
            failure = failures.describe(env, operation, error, self.runners.get(env))
            failures.announce(restart, failure)
            self._discard(env)
            failures.pause(restart.pause)
            try:
                self._rebuild(env)
            except Exception as again:
                operation, error = BUILD, again
            else:
                return True
        self.fail(env, operation, error)
        return False

    def _rebuild(self, env: int) -> None:
        try:
            self._build(env)
        except Exception:
            self._discard(env)
            raise

    def _discard(self, env: int) -> None:
        self._words[ACTIVITY] = activity(CLOSE, env)
        self.runners.pop(env, None)
        self.changes += 1
        with contextlib.suppress(Exception):
            self.instances.pop(env).close()

    def close(self, stuck: int | None = None) -> None:
        """Close every env, even if SIGTERM has to break into one that hangs."""
        terminated = False
        for env in sorted(self.instances, key=lambda env: env == stuck):
            try:
                self._words[ACTIVITY] = activity(CLOSE, env)
                self.instances.pop(env).close()
            except Terminated:
                terminated = True
            except Exception:
                print(f"vecenv: env {env} raised in close:", file=sys.stderr)
                traceback.print_exc()
        self._words[ACTIVITY] = activity(CLOSE)
        self.runners.clear()
        self.replayers.clear()
        self.origins.clear()
        if terminated:
            raise Terminated


def _derived_seed(seed: int | None, restart: int) -> int | None:
    if seed is None:
        return None
    return int(np.random.SeedSequence([seed, restart]).generate_state(1)[0] >> 1)
