"""Optional libraries: each is imported on first use, and says how to mend it when that fails."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType


@dataclass(eq=False)
class Library:
    name: str
    purpose: str
    install: str  # the command that installs it
    importer: Callable[[], ModuleType]  # raises ImportError for a version that cannot serve
    needs_gpu: bool = False
    # The module, or why it failed. A failed import is slow, and would fail again.
    outcome: ModuleType | str | None = field(default=None, init=False)

    def problem(self) -> str | None:
        """Why the library does not load, or None if it does."""
        if self.outcome is None:
            try:
                self.outcome = self.importer()
            except Exception as error:  # a broken install can raise anything
                self.outcome = _one_line(error.__cause__ or error)  # CuPy adds a page of advice
        return self.outcome if isinstance(self.outcome, str) else None

    def complaint(self) -> str:
        return (
            f"{self.name} could not be loaded ({self.problem()}); install it with `{self.install}`."
        )

    def load(self) -> ModuleType:
        """The module, or an ImportError that says how to install it."""
        self.problem()
        if not isinstance(self.outcome, ModuleType):
            raise ImportError(self.complaint())
        return self.outcome


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
