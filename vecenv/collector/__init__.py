"""Whole rollouts, with the policy inside the workers. docs/collecting.md is the manual."""
