"""When the rules next need a round, if nothing happens before. A rehearsal skips the rounds in between."""

from dataclasses import dataclass, field


@dataclass
class Alarms:
    """The moments that one round has waited for in vain, in the controller's time."""

    deadlines: set[float] = field(default_factory=set)
    # At these a rule looks again at what it has seen before. It finds the same unless something has changed.
    polls: set[float] = field(default_factory=set)
