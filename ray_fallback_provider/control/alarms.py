"""When the rules next need a round, if nothing happens before. A rehearsal skips the rounds in between."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Poll(NamedTuple):
    """A rule's next look at what it has seen before. It finds the same, unless something has changed."""

    at: float
    every: float


@dataclass
class Alarms:
    """What one round has found not to be due yet, in the controller's time."""

    deadlines: set[float] = field(default_factory=set)
    polls: set[Poll] = field(default_factory=set)
