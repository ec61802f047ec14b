"""Learns from spot interruptions which places are steady, and where not to buy spot for a while.

A place gets a strike each time that it takes nodes back soon after giving them, and is then avoided for a
cool-down that doubles with each strike. And work that loses one spot node after another gives up spot
altogether, however many zones are left: the next node to be delivered inherits the count of losses from the
one that was lost, and the nodes of a gang share one count.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from ray_fallback_provider.clock import Clock
from ray_fallback_provider.config.offerings import Offering
from ray_fallback_provider.control.memory import Memory, SpotPlace

COOL_DOWN_SECONDS = 300.0
MAX_COOL_DOWN_SECONDS = 6 * 3600.0
STEADY_SECONDS = 2 * 3600.0  # a node that lasts this long clears its place's strikes
FORGET_SECONDS = 24 * 3600.0  # and so does this long with no loss
TRIAL_SECONDS = 900.0  # for which a new node in an unsteady place must last, before work is moved to it
SAME_LOSS_SECONDS = 150.0  # losses this close together are one event
STREAK_SECONDS = 6 * 3600.0  # a node that lasts this long clears its work's count of losses
HEIR_SECONDS = 1800.0  # for how long a lost node's count waits for the node that replaces it
LOSSES_BEFORE_ON_DEMAND = 3


@dataclass(frozen=True)
class _Streak:
    losses: int
    at: float
    gpus: bool
    on_trial: bool = False  # bought for a move, so that at first its loss interrupts nothing


def place_of(offering: Offering) -> str:
    return f"{offering.group.instance_type} in {offering.zone} (spot)"


class SpotRecord:
    """Which spot offerings to prefer and to avoid, from the nodes that they gave and took back."""

    def __init__(self, clock: Clock, memory: Memory) -> None:
        self._clock = clock
        self._places = memory.spot
        self._streaks: dict[str, _Streak] = {}  # by live spot instance
        self._lost: set[str] = set()  # a loss is seen twice: as a notice, and as an ended instance
        self._orphans: list[_Streak] = []  # of lost nodes that have no heir yet
        self._gave_up_at = float("-inf")  # when some work last gave up spot

    def note_delivery(self, id: str, offering: Offering, for_move: bool) -> None:
        now, gpus = self._clock.now(), bool(offering.gpus)
        self._orphans = [orphan for orphan in self._orphans if now - orphan.at < HEIR_SECONDS]
        parents = (orphan for orphan in self._orphans if orphan.gpus == gpus and not for_move)
        if parent := max(parents, key=lambda orphan: orphan.losses, default=None):
            self._orphans.remove(parent)
        if offering.market == "spot":
            self._streaks[id] = _Streak(parent.losses if parent else 0, now, gpus, for_move)

    def note_losses(self, lost: Iterable[tuple[str, Offering, Collection[str]]]) -> None:
        """Takes each reclaimed instance's id, its offering, and the ids of the other nodes of its gangs."""
        now, shared = self._clock.now(), {}
        for id, offering, siblings in lost:
            if offering.market != "spot" or id in self._lost:
                continue
            self._lost.add(id)
            streak = self._streaks.pop(id, _Streak(0, now, bool(offering.gpus)))
            age, place = now - streak.at, self._places.setdefault(place_of(offering), SpotPlace())
            if now - place.lost_at > SAME_LOSS_SECONDS:
                place.strikes, place.lost_at = (
                    1 + (0 if age >= STEADY_SECONDS else self.strikes(offering)),
                    now,
                )
            if not (streak.on_trial and age < TRIAL_SECONDS):
                orphan = replace(streak, losses=0 if age >= STREAK_SECONDS else streak.losses + 1, at=now)
                self._orphans.append(orphan)
                shared.update(dict.fromkeys(siblings, orphan))
                self._gave_up_at = now if orphan.losses >= LOSSES_BEFORE_ON_DEMAND else self._gave_up_at
        for id in shared.keys() & self._streaks.keys():
            self._streaks[id] = max(self._streaks[id], shared[id], key=lambda streak: streak.losses)

    def keep_only(self, ids: Collection[str]) -> None:
        self._streaks = {id: streak for id, streak in self._streaks.items() if id in ids}
        self._lost.intersection_update(ids)

    def strikes(self, offering: Offering, within: float = FORGET_SECONDS) -> int:
        place = self._places.get(place_of(offering)) if self._places and offering.market == "spot" else None
        return place.strikes if place and self._clock.now() - place.lost_at < within else 0

    def needs_trial(self, offering: Offering) -> bool:
        """Whether work should move there only once a node has lasted for TRIAL_SECONDS."""
        wary = offering.market == "spot" and self._clock.now() - self._gave_up_at < STEADY_SECONDS
        return wary or self.strikes(offering) > 1

    def cool_downs(self) -> dict[str, tuple[int, float]]:
        """For each place that is being avoided: its strikes, and until when."""
        ends = {}
        for name, place in self._places.items():
            seconds = min(MAX_COOL_DOWN_SECONDS, COOL_DOWN_SECONDS * 2 ** min(place.strikes - 1, 9))
            if place.lost_at + seconds > self._clock.now():
                ends[name] = place.strikes, place.lost_at + seconds
        return ends

    def cooling(self, offerings: Iterable[Offering]) -> dict[str, float]:
        """By the key of each of these whose place is being avoided: until when."""
        ends = self.cool_downs()
        spot = (o for o in offerings if o.market == "spot") if ends else ()
        return {o.key: end[1] for o in spot if (end := ends.get(place_of(o)))}

    def avoided(self, offerings: Collection[Offering], can_return: bool) -> list[set[str]]:
        """Offering keys: those to avoid for work that has just lost its node, and those to avoid for all.

        Zones tend to run out together. So if the work `can_return` to spot later, it also avoids each place
        that has taken nodes back lately.
        """
        now = self._clock.now()
        orphans = [orphan for orphan in self._orphans if now - orphan.at < HEIR_SECONDS]
        tired = {orphan.gpus for orphan in orphans if orphan.losses >= LOSSES_BEFORE_ON_DEMAND}
        hurt = {orphan.gpus for orphan in orphans if can_return}
        spot = [o for o in offerings if o.market == "spot"] if tired or hurt else []
        shaky = {o.key for o in spot if bool(o.gpus) in hurt and self.strikes(o, within=STEADY_SECONDS)}
        return [
            shaky | {o.key for o in spot if bool(o.gpus) in tired},
            set(self.cooling(offerings)),
        ]
