"""Tells whether an env is fit to be vectorised."""

from vecenv.checking.findings import Finding, Findings
from vecenv.checking.verdicts import check

__all__ = ["Finding", "Findings", "check"]
