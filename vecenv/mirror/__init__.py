"""Gives a fresh interpreter what a fork, made when the envs were built, would have inherited.

`snapshot.take_snapshot` writes all of that to one file, the store, and `arrival.install` reads the
store in a worker or a replay. A module is *mirrored* if its globals are copied: it is the user's,
or defines an env. A value is *named* if the envs' code refers to it, as `reach.py` finds out.

Recordings hold pickles that name this package's functions and classes, so those keep their names
and their arguments.
"""
