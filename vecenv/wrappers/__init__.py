"""Wrappers for vector envs and pools."""

from vecenv.wrappers.legacy import LegacyAutoreset
from vecenv.wrappers.pool import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics

__all__ = ["LegacyAutoreset", "NormalizeObservation", "NormalizeReward", "RecordEpisodeStatistics"]
