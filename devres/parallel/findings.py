"""What `devres.check` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One thing that will go wrong: where it is, what happens and how to repair it."""

    path: str
    """Dotted, as `named_modules` spells it; empty for the model itself."""
    problem: str
    fix: str

    def __str__(self) -> str:
        return f"{self.path or '(the model)'}: {self.problem}\n    Fix: {self.fix}"


class Findings(list[Finding]):
    """A list of findings that prints as a report, at the prompt too."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "No problems found."
