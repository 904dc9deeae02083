"""Worker processes: their placement, start, loop, death and clean-up."""
