"""Gives a fresh interpreter what a fork, made when the envs were built, would have inherited.

`source.Snapshot` writes all of it to one file at once, and `arrival.install` reads that file in a
worker or a replay. Recordings hold pickles that name this package's functions and classes, so
those keep their names and their arguments.
"""
