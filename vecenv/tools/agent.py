"""An untrained torch policy that costs what CleanRL's PPO agent costs between two steps."""

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from vecenv.tools.rounds import Policy
from vecenv.validation import require


def torch_policy(observation_space: Space, action_space: Space) -> Policy:
    """Build an actor and a critic, each with two hidden layers of 64 units, for one env's spaces.

    Like a rollout of PPO, the policy samples from a `torch.distributions` object, and also computes
    log-probabilities, entropies and values. It has its own weights, but draws from torch's global
    generator.

    Raises:
        ValueError: The observations are not vectors, or the actions not `Discrete` or vectors.
    """
    torch = require("torch", "torch")
    if not (_is_vector(observation_space) and _is_supported_action(action_space)):
        raise ValueError(
            "the torch policy needs a 1-dimensional Box of observations, and actions that are "
            f"Discrete or such a Box of floats; found {_name(observation_space)} and "
            f"{_name(action_space)}. For other envs, give your policy's time in --policy-seconds."
        )
    inputs = int(np.prod(observation_space.shape or ()))
    discrete = isinstance(action_space, Discrete)
    outputs = action_space.n if isinstance(action_space, Discrete) else action_space.sample().size
    nn = torch.nn
    actor, critic = (
        nn.Sequential(
            nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, int(size))
        )
        for size in (outputs, 1)
    )
    log_std = torch.zeros(1, int(outputs))

    def act(observations: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            batch = torch.tensor(observations, dtype=torch.float32)
            output = actor(batch)
            if discrete:
                distribution = torch.distributions.Categorical(logits=output)
            else:
                distribution = torch.distributions.Normal(output, log_std.expand_as(output).exp())
            actions = distribution.sample()
            distribution.log_prob(actions), distribution.entropy(), critic(batch)
        if isinstance(action_space, Discrete):
            return actions.numpy() + action_space.start
        assert isinstance(action_space, Box)
        return actions.numpy().clip(action_space.low, action_space.high)

    return act


def _is_vector(space: Space) -> bool:
    return isinstance(space, Box) and len(space.shape) == 1


def _is_supported_action(space: Space) -> bool:
    return isinstance(space, Discrete) or (_is_vector(space) and np.dtype(space.dtype).kind == "f")


def _name(space: Space) -> str:
    return f"{type(space).__name__}{space.shape or ''}"
