"""Drives each front as a careful trainer would, and hands every row to its env's model."""

import contextlib
import faulthandler
import random
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.error import NoAsyncCallError

import vecenv
from tests.engine.chaos.envs import Talker, cart_pole, talkers
from tests.engine.chaos.faults import STEP_TIMEOUT
from tests.engine.chaos.models import CartPoleModel, HostedModel, ProbeModel

WORKERS = 3
HANG_SECONDS = 90


def row_of(batch, row):
    """One env's part of a batched info or observation."""
    if not isinstance(batch, dict):
        return batch[row]
    keys = [key for key in batch if key[0] != "_" and batch.get(f"_{key}", {row: True})[row]]
    return {key: row_of(batch[key], row) for key in keys}


class Driver:
    count, model, named, can_record = 7, ProbeModel, True, True

    def __init__(self, saboteur, mode, context, seed):
        self.saboteur, self.attempt, self.counts = saboteur, saboteur.attempt, saboteur.counts
        self.mode, self.dice, self.as_text = mode, random.Random(seed + 2), seed % 4 < 2
        self.all = range(self.count)
        self.models = [self.model(env * self.named, mode, self.counts) for env in self.all]
        options = {
            "context": context,
            "num_workers": WORKERS,
            "on_failure": "restart",
            "max_restarts": 10**6,
            "step_timeout": STEP_TIMEOUT,
            "record_dir": "crashes" if seed % 2 and self.can_record else None,
        }
        # The timeouts are short, to keep stops cheap. Only at first are they not survived, and
        # then a slow machine gets longer.
        start_timeout = 4 if context == "spawn" else 1
        for tries_left in reversed(range(5)):
            try:
                self.envs = self.build(start_timeout=start_timeout, **options)
                break
            except vecenv.StepTimeout:
                if not tries_left:
                    raise
                start_timeout *= 3

    def factories(self):
        return [partial(Talker, env, self.as_text) for env in self.all]

    def prepare(self):
        for model in self.models:
            model.gain = model.name + 0.5
        self.envs.set_attr("gain", [model.gain for model in self.models])

    def run(self):
        self.prepare()
        self.reset(self.all)
        with self.saboteur.at_work(self.envs):
            calm = 0
            while calm < 50:
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
                self.advance()
                calm += self.saboteur.done
            self.counts["restarts"] = sum(worker.restarts for worker in self.envs.workers)
        faulthandler.cancel_dump_traceback_later()
        return self.counts

    def actions(self, envs):
        poison = self.saboteur.poison
        for model in (self.models[env] for env in envs):
            model.action = poison.pop() if poison and not model.ended else self.dice.randrange(100)
        return np.array([self.models[env].action for env in envs])

    def expect_reset(self, envs):
        seed = self.dice.randrange(2**30)
        for env in envs:
            self.models[env].action, self.models[env].seed = None, seed + env
        return seed

    def insist(self, function, *args, **kwargs):
        while not (done := self.attempt(function, *args, **kwargs)):
            pass
        return done[0]

    def check(self, envs, rows, result):
        for env, row in zip(envs, rows, strict=True):
            self.models[env].check(*(row_of(part, row) for part in result))


class Vector(Driver):
    def build(self, **options):
        return vecenv.AsyncVectorEnv(self.factories(), autoreset_mode=self.mode, **options)

    def reset(self, envs):
        options = {"reset_mask": np.isin(self.all, envs)}
        observations, info = self.insist(
            self.envs.reset, seed=self.expect_reset(envs), options=options
        )
        self.check(envs, envs, (observations, *np.zeros((3, self.count)), info))
        for env, model in enumerate(self.models):
            model.compare(row_of(observations, env))

    def advance(self):
        ended = [env for env in self.all if self.models[env].ended]
        if ended and self.mode == "Disabled":
            self.reset(ended)
        done = self.attempt(self.envs.step, self.actions(self.all))
        # If no step is pending, the exception came just before it was sent or just as it returned.
        with contextlib.suppress(NoAsyncCallError):
            if not done and self.dice.random() < 0.7:
                done = self.attempt(self.envs.step_wait)
        if done:
            self.check_step(done[0])
        else:
            self.reset(self.all)

    def check_step(self, result):
        self.check(self.all, self.all, result)


class Batched(Vector):
    count, model = 24 * WORKERS, CartPoleModel

    def factories(self):
        return [cart_pole] * self.count

    def prepare(self):
        kinds = [(worker.kind, worker.reason) for worker in self.envs.stats().workers]
        assert all(kind != "plain" for kind, _ in kinds), kinds


class Hosted(Vector):
    model, named, can_record = HostedModel, False, False

    def build(self, **options):
        make = partial(talkers, mode=self.mode)
        return vecenv.make_vec(make, self.count, "vector_entry_point", **options)

    def prepare(self):
        """Single envs take no settings."""


class SB3(Vector):
    def build(self, **options):
        from vecenv.sb3 import SubprocVecEnv  # It brings torch.

        self.as_text = False
        return SubprocVecEnv(self.factories(), **options)

    def prepare(self):
        """Its `set_attr` reaches only the outermost wrapper."""

    def reset(self, envs):
        def seeded_reset():
            self.envs.seed(seed)
            return self.envs.reset()

        seed = self.expect_reset(envs)
        observations = self.insist(seeded_reset)
        self.check(envs, envs, (observations, *np.zeros((3, self.count)), self.envs.reset_infos))

    def check_step(self, result):
        observations, rewards, dones, infos = result
        truncated = np.array([info["TimeLimit.truncated"] for info in infos])
        for env in np.flatnonzero(dones):
            ending = {"final_obs": infos[env]["terminal_observation"], "final_info": infos[env]}
            infos[env] = {**self.envs.reset_infos[env], **ending}
        super().check_step((observations, rewards, dones & ~truncated, truncated, infos))


class Pool(Driver):
    ordered = False

    def build(self, **options):
        options |= {"ordered": self.ordered, "autoreset_mode": self.mode}
        return vecenv.Pool(self.factories(), 3, **options)

    def reset(self, envs):
        self.insist(self.envs.async_reset, self.expect_reset(envs), env_id=list(envs))

    def advance(self):
        if self.dice.random() < 0.01:  # Also brings back a batch that an exception took from recv.
            self.reset(self.all)
        try:
            done = self.attempt(self.envs.recv)
        except vecenv.SlotOwnershipError:
            assert self.counts["exceptions from handlers"]
            self.reset(self.all)
            return
        if not done:
            return
        envs = done[0][4]["env_id"].tolist()
        self.check(envs, range(len(envs)), done[0])
        ended = [env for env in envs if self.models[env].ended and self.mode == "Disabled"]
        if ended:
            self.reset(ended)
        if envs := [env for env in envs if env not in ended]:
            actions = self.actions(envs)
            if not self.attempt(self.envs.send, actions, envs):
                with contextlib.suppress(vecenv.SlotOwnershipError):  # It had been sent after all.
                    self.envs.send(actions, envs)


class Ordered(Pool):
    ordered = True


class BatchedPool(Pool, Batched):
    def build(self, **options):
        return vecenv.Pool(self.factories(), self.count - 4, autoreset_mode=self.mode, **options)


class EnvPool(Pool):
    named = False

    def build(self, **options):
        from vecenv.envpool import make_gymnasium

        if "Talker-v0" not in gym.registry:
            gym.register("Talker-v0", lambda: Talker(), disable_env_checker=True)
        batch_size = 3 if self.as_text else self.count
        return make_gymnasium("Talker-v0", num_envs=self.count, batch_size=batch_size, **options)

    def prepare(self):
        """It takes no settings."""

    def reset(self, envs):
        for model in self.models:
            model.action = None
        self.insist(self.envs.async_reset)

    def check(self, envs, rows, result):
        super().check(envs, rows, result)
        expected = [self.models[env].steps for env in envs] + result[3]
        assert result[4]["elapsed_step"].tolist() == expected.tolist()


DRIVERS = {
    "vector": Vector,
    "pool": Pool,
    "ordered": Ordered,
    "batched": Batched,
    "batched-pool": BatchedPool,
    "hosted": Hosted,
    "sb3": SB3,
    "envpool": EnvPool,
}
