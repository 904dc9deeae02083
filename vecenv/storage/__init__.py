"""What users keep: recordings and checkpoints."""
