"""Gives a fresh worker what a forked one would have inherited from the script.

Both sides are here, since each mechanism reads best whole. `source.Mirror` is the parent's end,
and `arrival.install` the worker's.
"""
