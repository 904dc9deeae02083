"""What `check` returns."""

import dataclasses
import textwrap
from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """The answer to one of `check`'s questions."""

    status: Literal["ok", "no", "fault", "unknown"]
    """One of four. "no" is a limit that vecenv reports when it matters, and so not a fault.
    "unknown" means that another fault kept the question from being answered.
    """
    detail: str
    remedy: str = ""


NOT_REACHED = Finding("unknown", "The env did not get that far.")


@dataclasses.dataclass(frozen=True, repr=False)
class Findings:
    """One finding for each question. It prints as a report."""

    runs: Finding
    """Can the env be built, reset, stepped and closed?"""
    seed: Finding
    """Do the same seed and actions give the same results?"""
    sibling: Finding
    """Does it behave the same beside another instance in one process as alone?"""
    observations: Finding
    """Do its observations fit its observation space?"""
    processes: Finding
    """Does `close()` end every process that it started?"""
    path: Finding = NOT_REACHED
    """Will a worker batch it, and if not, why? The plain path is slower, but no fault."""
    resumes: Finding = NOT_REACHED
    """After a checkpoint is loaded, does it go on as if it had never stopped?"""

    @property
    def faults(self) -> dict[str, Finding]:
        """By question, the findings that are faults."""
        return {name: finding for name, finding in vars(self).items() if finding.status == "fault"}

    @property
    def ok(self) -> bool:
        """Whether no finding is a fault."""
        return not self.faults

    def __repr__(self) -> str:
        lines = []
        for name, (status, detail, remedy) in vars(self).items():
            head = f"{status.upper() if status == 'fault' else status:8}{name:14}"
            text = f"{detail}\nRemedy: {remedy}" if remedy else detail
            lines.append(head + textwrap.indent(text, " " * len(head)).lstrip())
        return "\n".join(lines)
