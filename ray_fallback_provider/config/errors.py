"""Errors in what the user wrote."""

from collections.abc import Iterable
from dataclasses import dataclass

# What reading a node_config raises for a value of the wrong kind. Only a cloud's own client validates it.
MALFORMED = (AttributeError, KeyError, TypeError, ValueError)
KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Problem:
    """One mistake: where it is in the file, what is wrong, and what to do about it."""

    path: KeyPath
    message: str
    remedy: str
    line: int | None = None

    @property
    def key(self) -> str:
        return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path).lstrip(".")

    def __str__(self) -> str:
        return f"{self.key}: {self.message}. {self.remedy}" if self.path else f"{self.message}. {self.remedy}"

    def in_file(self, file: str | None, level: str = "") -> str:
        """As a compiler would put it, so that editors and terminals can jump there."""
        where = ":".join(str(part) for part in (file, self.line) if part is not None)
        return ": ".join(filter(None, (file and where, level, str(self))))


class ConfigError(ValueError):
    """Raised for a file with mistakes. It holds every problem found, so that all can be fixed at once."""

    def __init__(self, problems: Iterable[Problem], file: str | None = None) -> None:
        self.problems = tuple(problems)
        self.file = file
        super().__init__("\n".join(problem.in_file(file) for problem in self.problems))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.problems, self.file)

    @classmethod
    def at(cls, path: KeyPath, message: str, remedy: str) -> "ConfigError":
        return cls([Problem(path, message, remedy)])
