"""The batched forms of envs, which lie at the bottom of a stack."""
