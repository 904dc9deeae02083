"""The ways of stepping one worker's share of the envs."""
