"""Any order of send, recv, reset, calls and misuse, against a model of who owns what."""

import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import vecenv
from tests.support.envs import Echo, echoes
from tests.support.lockstep import MODES, NEXT_STEP, SAME_STEP, quick

LENGTH = 2
RAISED = "raised"


class PoolMachine(RuleBasedStateMachine):
    """The model is a second copy of each env, stepped as each command is sent."""

    worker_counts = (0,)
    pool = None

    @initialize(data=st.data(), mode=st.sampled_from(MODES), ordered=st.booleans())
    def start(self, data, mode, ordered):
        n = data.draw(st.integers(1, 7), label="envs")
        size = data.draw(st.integers(1, n), label="batch size")
        options = quick(data.draw(st.sampled_from(self.worker_counts), label="workers"))
        self.pool = vecenv.Pool(
            echoes(n, LENGTH), size, ordered=ordered, autoreset_mode=mode, **options
        )
        self.mode, self.everyone = mode, list(range(n))
        self.twins = [Echo(env, LENGTH) for env in self.everyone]
        self.in_flight = {}
        """What each env in flight is to return."""
        self.ended, self.broken = set(), set()
        self.turn = self.last_action = 0
        self.reset_all()

    def teardown(self):
        if self.pool is not None:
            self.pool.close()

    def owned(self):
        return [env for env in self.everyone if env not in self.in_flight.keys() | self.broken]

    def some(self, data, envs):
        order = data.draw(st.permutations(envs))
        return order[: len(order) - data.draw(st.integers(0, len(order) - 1))]

    def expect_reset(self, env):
        self.ended.discard(env)
        self.broken.discard(env)
        self.in_flight[env] = (self.twins[env].reset()[0].tolist(), 0.0, False, False, None)

    def expect_step(self, env, action):
        if env in self.ended:
            self.expect_reset(env)
        elif action < 0:
            self.in_flight[env] = RAISED
        else:
            observation, reward, terminated, truncated, _ = self.twins[env].step(action)
            final = None
            if (terminated or truncated) and self.mode is SAME_STEP:
                final, observation = observation.tolist(), self.twins[env].reset()[0]
            elif (terminated or truncated) and self.mode is NEXT_STEP:
                self.ended.add(env)
            self.in_flight[env] = (observation.tolist(), reward, terminated, truncated, final)

    def rotation(self):
        return [(self.turn + k) % len(self.twins) for k in range(self.pool.batch_size)]

    def can_receive(self):
        if self.pool.ordered:
            return self.in_flight.keys() >= set(self.rotation())
        return len(self.in_flight) >= self.pool.batch_size

    @rule()
    def reset_all(self):
        self.pool.async_reset()
        self.turn = 0
        for env in self.everyone:
            self.expect_reset(env)

    @rule(data=st.data())
    def reset_some(self, data):
        envs = self.some(data, self.everyone)
        self.pool.async_reset(env_id=envs)
        self.turn = 0 if len(envs) == len(self.everyone) else self.turn
        for env in envs:
            self.expect_reset(env)

    @precondition(owned)
    @rule(
        data=st.data(),
        form=st.sampled_from([list, np.array, np.int16, np.float32, lambda a: np.array(a, object)]),
        spoil=st.sampled_from([False] * 5 + [True]),
    )
    def send(self, data, form, spoil):
        envs = self.some(data, self.owned())
        actions = list(range(self.last_action, self.last_action + len(envs)))
        self.last_action += len(envs)
        actions[0] = -1 if spoil else actions[0]
        self.pool.send(form(actions), envs)
        for env, action in zip(envs, actions, strict=True):
            self.expect_step(env, action)

    @rule(rounds=st.integers(1, 8))
    def recv_and_send_back(self, rounds):
        for _ in range(rounds):
            if (ids := self.receive()) is not None:
                self.pool.send(ids + 100, ids)
                for env in ids.tolist():
                    self.expect_step(env, env + 100)

    @rule()
    def recv(self):
        self.receive()

    def receive(self):
        if not self.can_receive():
            with pytest.raises(vecenv.SlotOwnershipError):
                self.pool.recv()
            return None
        try:
            observations, rewards, terminated, truncated, info = self.pool.recv(timeout=60)
        except ArithmeticError as error:
            self.note_failures(error)
            return None
        ids = info["env_id"].tolist()
        assert len(ids) == self.pool.batch_size and info["index"].tolist() == ids
        assert ids == self.rotation() or not self.pool.ordered
        self.turn = (self.turn + len(ids)) % len(self.twins)
        finals = [f if f is None else f.tolist() for f in info.get("final_obs", [None] * len(ids))]
        rows = zip(observations.tolist(), rewards, terminated, truncated, finals, strict=True)
        assert list(rows) == [self.in_flight.pop(env) for env in ids]
        return info["env_id"]

    def note_failures(self, error):
        """Every env of the batch that raised is now the caller's, and needs a reset."""
        assert self.in_flight[error.env_id] == RAISED
        for env in [env for env, result in self.in_flight.items() if result == RAISED]:
            with pytest.raises((ResetNeeded, vecenv.SlotOwnershipError)) as refusal:
                self.pool.send([1], [env])
            if refusal.type is ResetNeeded:
                del self.in_flight[env]
                self.broken.add(env)
        assert error.env_id in self.broken

    @precondition(lambda self: self.in_flight or self.broken)
    @rule(data=st.data())
    def send_to_an_env_that_cannot_step(self, data):
        env = data.draw(st.sampled_from(sorted(self.in_flight.keys() | self.broken)))
        envs = [*self.owned(), env]
        with pytest.raises(ResetNeeded if env in self.broken else vecenv.SlotOwnershipError):
            self.pool.send([999] * len(envs), envs)

    @precondition(owned)
    @rule(mistake=st.sampled_from(["negative", "too large", "repeated", "count", "shape"]))
    def send_nonsense(self, mistake):
        envs = self.owned()
        extra = {"negative": [-1], "too large": [len(self.twins)], "repeated": envs[:1]}
        envs += extra.get(mistake, [])
        shape = {"count": (len(envs) + 1,), "shape": (len(envs), 2)}.get(mistake, len(envs))
        with pytest.raises(ValueError):
            self.pool.send(np.full(shape, 999), envs)

    @rule(data=st.data())
    def call(self, data):
        envs = self.some(data, self.everyone)
        assert self.pool.call_at(envs, "render") == tuple(self.twins[env].render() for env in envs)


@pytest.mark.parametrize(("worker_counts", "examples"), [((0,), 60), ((1, 2, 3), 12)])
def test_any_use_of_a_pool_agrees_with_the_model(worker_counts, examples):
    machine = type("Machine", (PoolMachine,), {"worker_counts": worker_counts})
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=40)
    )
