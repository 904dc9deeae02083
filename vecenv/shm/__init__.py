"""Shared memory: segments, the layout of spaces and infos in them, and signalling."""
