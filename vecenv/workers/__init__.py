"""The child's side: its start, and its loop."""
