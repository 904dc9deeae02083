"""Torch modules as params, and tensors as actions, extras and state."""

import collections

import numpy as np
import pytest

import vecenv
from tests.collector.oracle import Loop, Walk, assert_equal, walks
from tests.support.compare import assert_same
from tests.support.fronts import output_of, script

pytestmark = pytest.mark.needs("torch")
SLICES = slice(0, 3), slice(3, 5)  # A matrix product's last bits depend on its number of rows.
HALVES = slice(0, None, 2), slice(1, None, 2)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def agent(torch):
    class Agent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            nn = torch.nn
            self.actor = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1))
            self.critic = nn.Linear(2, 1).to(torch.bfloat16)
            self.turned = nn.Parameter(torch.randn(2, 2).T)
            self.register_buffer("mean", torch.zeros(2), persistent=False)
            self.scale = 1.0

        def forward(self, obs):
            x = (torch.as_tensor(obs, dtype=torch.float32) - self.mean) @ self.turned
            action = self.actor(x) * self.scale * (1 if self.training else -1)
            return action, {"value": self.critic(x.bfloat16()).float()[:, 0]}

    torch.manual_seed(0)
    return Agent()


@pytest.mark.parametrize(("policy_in", "groups"), [("workers", SLICES), ("caller", HALVES)])
def test_all_of_a_module_counts_as_it_is_at_each_call(torch, agent, policy_in, groups):
    def policy(agent, obs):
        assert not torch.is_grad_enabled()
        return agent(obs)

    loop = Loop(walks(5), lambda agent, obs: agent(obs), 6, groups=groups)
    optimizer = torch.optim.SGD(agent.parameters(), 0.01)
    with vecenv.Collector(walks(5), policy, 6, num_workers=2, policy_in=policy_in) as collector:
        for call in range(3):
            assert_equal(batch := collector.collect(agent), loop.collect(agent))
            agent(batch.obs[0])[0].sum().backward()
            optimizer.step()
            agent.mean += 0.5
            agent.scale /= 2
            agent.train(call != 0)
        agent.actor[2] = torch.nn.Linear(64, 2)
        with pytest.raises(ValueError, match=r"params.actor.2.weight was .*\(1, 64\).*\(2, 64\)"):
            collector.collect(agent)


def test_a_recurrent_state_of_tensors_reaches_the_policy_as_tensors(torch):
    def policy(cell, obs, state):
        state = cell(torch.as_tensor(obs, dtype=torch.float32), state)
        return state[0][:, :1], {}, state

    def on_arrays(cell, obs, state):
        return policy(cell, obs, tuple(map(torch.tensor, state)))

    cell, initial = torch.nn.LSTMCell(2, 3), (torch.zeros(3), torch.ones(3))
    loop = Loop(walks(5), on_arrays, 7, initial_state=initial, groups=SLICES)
    with vecenv.Collector(walks(5), policy, 7, initial_state=initial, num_workers=2) as collector:
        for _ in range(2):
            assert_equal(collector.collect(cell), loop.collect(cell))


def test_odd_tensors_and_layers_arrive_as_they_are(torch):
    nn, Pair = torch.nn, collections.namedtuple("Pair", "first second")
    images = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3).eval())
    layers = Pair(images.to(memory_format=torch.channels_last), nn.LSTM(2, 2))
    odd = [torch.empty(0, 3), torch.tensor(True), torch.arange(9.0)[4::9], torch.ones(1).expand(3)]

    def policy(params, obs):
        (images, lstm), odd = params
        x = torch.as_tensor(obs, dtype=torch.float32)
        features = images(x[:, :, None, None].expand(-1, 2, 2, 2)).flatten(1)
        rest = torch.cat([each.flatten().float() for each in odd]).expand(len(x), -1)
        return features[:, :1], {"lstm": lstm(x[None])[0][0], "rest": rest}

    with torch.no_grad(), vecenv.Collector(walks(2), policy, 3, num_workers=1) as collector:
        expected = Loop(walks(2), policy, 3).collect((layers, odd))
        assert_equal(collector.collect((layers, odd)), expected)


def test_what_names_a_gpu_reaches_the_workers_naming_the_cpu(torch):
    def policy(params, obs):
        return torch.zeros(len(obs), 1, device=params["device"]) + params["weight"]

    params = {"device": torch.device("cuda:0"), "weight": torch.ones(1, requires_grad=True) * 2}
    with vecenv.Collector(walks(2), policy, 2) as collector:
        assert (collector.collect(params).actions == 2).all()


@pytest.mark.parametrize("workers", [1, 3])
def test_the_policy_and_the_envs_draw_from_torch_apart(torch, workers):
    class Drawing(Walk):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, torch.rand(()).item(), *rest

    def run(policy):
        with vecenv.Collector([Drawing] * 3, policy, 8, num_workers=workers) as collector:
            return [collector.collect() for _ in range(2)][-1]

    def sample(_, obs):
        return torch.rand(len(obs), 1)

    assert_equal(batch := run(sample), run(sample))
    assert_same(batch.rewards, run(lambda _, obs: np.zeros((len(obs), 1))).rewards)
    assert len({*batch.actions.flat, *batch.rewards.flat}) == 48


def test_cleanrls_agent_in_a_script_samples_alike_in_forked_and_fresh_workers(torch):
    code = """
        import gymnasium as gym, torch, vecenv
        from torch import nn

        class Agent(nn.Module):
            def __init__(self):
                super().__init__()
                self.actor = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))

            def get_action(self, x):
                probs = torch.distributions.Categorical(logits=self.actor(x))
                action = probs.sample()
                return action, {"logp": probs.log_prob(action)}

        def policy(agent, obs):
            return agent.get_action(torch.tensor(obs))

        agent, env_fns = Agent(), [lambda: gym.make("CartPole-v1")] * 4
        for context in (None, "spawn"):
            with vecenv.Collector(env_fns, policy, 20, num_workers=1, context=context) as collector:
                batch = collector.collect(agent)
                print(collector.workers[0].start_method, batch.extras["logp"].tobytes().hex())
    """
    (fork, forked), (spawn, fresh) = map(str.split, output_of(script(code)).splitlines())
    assert (fork, spawn) == ("fork", "spawn") and forked == fresh
