"""The batched forms of wrappers."""
