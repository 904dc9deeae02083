"""Tells whether an env is fit to be vectorised."""

from vecenv.tools.checking.findings import Finding, Findings
from vecenv.tools.checking.verdicts import check

__all__ = ["Finding", "Findings", "check"]
