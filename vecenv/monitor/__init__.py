"""Watches an engine at work: stats, and the diagnosis of stalls."""
