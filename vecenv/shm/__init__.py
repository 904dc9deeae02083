"""What crosses between processes: segments, the layout of data in them, signals and messages."""
