"""What the in-memory clouds answer when they do not do as they are asked."""

import re

from ray_fallback_provider.backends.ec2.errors import verdict_of
from ray_fallback_provider.backends.errors import Action, Cause, Refusal, Scope, Verdict

_STOCKOUT = Verdict(Action.MOVE_ON, Scope.OFFERING, Cause.STOCKOUT, fewer_may_fit=True)
_QUOTA = Verdict(Action.MOVE_ON, Scope.QUOTA_GROUP, Cause.QUOTA, fewer_may_fit=True)
_GCE_CODES = {
    "ZONE_RESOURCE_POOL_EXHAUSTED.*|insufficientCapacity": _STOCKOUT,
    "QUOTA_EXCEEDED|quotaExceeded": _QUOTA,
    "GPUS_ALL_REGIONS": Verdict(Action.MOVE_ON, Scope.PROJECT_GPUS, Cause.QUOTA, fewer_may_fit=True),
}

THROTTLED = Refusal(Verdict(Action.WAIT), "Throttled")
UNKNOWN = Refusal(Verdict(Action.SETTLE), "InternalError")
NOT_FOUND = Refusal(Verdict(Action.WAIT), "NotFound", "the instance cannot be seen yet")
SPENT = Refusal(Verdict(Action.NEW_TOKEN), "TokenSpent", "the instances of this token have ended")
EXPIRED = Refusal(Verdict(Action.NOT_SENT, Scope.REGION, Cause.CONFIG, 60), "ExpiredCredentials")
CANNOT_START = Refusal(_STOCKOUT, "CannotStart", "no room to start the stopped instance")
INTERRUPTED = Refusal(Verdict(Action.MOVE_ON, Scope.OFFERING, Cause.INTERRUPTION), "Interrupted")
BLOCK_ENDS = Refusal(Verdict(Action.MOVE_ON, Scope.OFFERING, Cause.INTERRUPTION), "ReservationEnds")
TIME_LIMIT = Refusal(Verdict(Action.MOVE_ON, Scope.NOTHING, Cause.INTERRUPTION), "TimeLimit")
QUEUED = Refusal(Verdict(Action.MOVE_ON, Scope.OFFERING, Cause.QUEUE), "Resources", "waiting for free nodes")

ENDINGS: dict[str | None, Refusal] = {
    "stockout": Refusal(Verdict(Action.MOVE_ON, Scope.OFFERING, Cause.STOCKOUT), "DiedWhilePending"),
    "interrupted": INTERRUPTED,
}


def rejected(why: str) -> Refusal:
    return Refusal(Verdict(Action.MOVE_ON, Scope.OFFERING, Cause.CONFIG), "Rejected", why)


def lack_of_room(code: str | None) -> Refusal:
    """A scenario may give either cloud's code, on any cloud."""
    if code is None:
        return Refusal(_STOCKOUT, "OutOfCapacity")
    gce = (verdict for pattern, verdict in _GCE_CODES.items() if re.fullmatch(pattern, code))
    return Refusal(next(gce, None) or verdict_of(code), code)
