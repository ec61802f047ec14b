"""What a cloud's error means. Each back end maps its codes to these in one table."""

from dataclasses import dataclass
from enum import Enum

STOCKOUT_SECONDS = 180.0


class Scope(Enum):
    """What a refusal rules out. All but the last two stay within the offering's site."""

    NOTHING = "nothing"
    OFFERING = "offering"  # the instance type in that zone and market, or that reservation or queue
    SUBNET = "subnet"
    ZONE = "zone"
    QUOTA_GROUP = "quota group"  # in that market
    MARKET = "market"
    NODE_CONFIG = "node config"  # every offering that would send the same node_config
    POOL = "pool"
    REGION = "region"
    PROJECT_GPUS = "project's GPUs"  # every GPU offering of the project, in any region


class Action(Enum):
    MOVE_ON = "move on"  # nothing was launched: remember the shortage, and plan again
    NOT_SENT = "not sent"  # like MOVE_ON, but it says nothing about an earlier try with this token
    WAIT = "wait"  # throttled: the same request again, later
    SETTLE = "settle"  # the outcome is unknown: the same request again until it is known
    NEW_TOKEN = "new token"  # this token is spent: clear what it made, and ask again


class Cause(Enum):
    STOCKOUT = "stockout"
    QUOTA = "quota"
    NOT_SOLD = "not sold"
    CONFIG = "config error"  # only the user can mend it
    OUTAGE = "outage"
    QUEUE = "queue"
    INTERRUPTION = "interruption"
    NEVER_JOINED = "never joined"


@dataclass(frozen=True)
class Verdict:
    """One row of a back end's table of errors."""

    action: Action
    scope: Scope = Scope.NOTHING
    cause: Cause = Cause.OUTAGE
    seconds: float = STOCKOUT_SECONDS  # how long the shortage lasts
    fewer_may_fit: bool = False  # a refusal of N nodes leaves N - 1 worth asking for


@dataclass(frozen=True)
class Refusal:
    """A cloud's answer, classified. `message` is shown to the user, so it holds no secret."""

    verdict: Verdict
    code: str
    message: str = ""

    def __str__(self) -> str:
        return f"{self.code}: {self.message}" if self.message else self.code


class CloudError(Exception):
    """The only exception that a back end raises for something that its cloud did or failed to do."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(str(refusal))
        self.refusal = refusal
