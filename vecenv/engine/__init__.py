"""The parent's side: what is in flight, and the workers' placement, launch, death and clean-up."""
