"""What all fronts share: their base, their arguments and the formats of infos."""
