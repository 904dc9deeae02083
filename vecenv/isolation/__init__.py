"""Keeps envs that share a worker from noticing each other, or finds that they would.

On Gymnasium each env has a forked process to itself. Here `captures` gives each env its own copy of
what its factory holds, and `randomness` gives it its own random streams. `signs` finds the envs for
which that is not enough, and each of those then gets a process.
"""
