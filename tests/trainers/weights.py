import torch
from torch.nn.utils import parameters_to_vector


def weights(module):
    return parameters_to_vector(module.parameters()).detach().clone()


def assert_learns_the_same(train, ours, theirs):
    """`train(env)` returns a network's weights before and after, and a count of episode ends."""
    before, found, episodes = train(ours)
    _, expected, expected_episodes = train(theirs)
    assert not torch.equal(before, found)
    assert torch.equal(found, expected)
    assert episodes == expected_episodes > 0
