"""A scenario's `expect`: what a rehearsal must find for it to pass."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, model_validator

from ray_fallback_provider.backends.errors import Cause
from ray_fallback_provider.config.times import Seconds
from ray_fallback_provider.config.values import Amount, Count, Market, Model, PlaceName, Text, any_spelling

ALL_WORK = "*"

_OUTCOMES: Any = Literal[("launched", "short", "throttled", "unknown", *(cause.value for cause in Cause))]


def _by_work(value: Any) -> Any:
    """One value stands for all the work."""
    return value if isinstance(value, dict) else {ALL_WORK: value}


_Places = Annotated[tuple[Text, ...], BeforeValidator(lambda v: v.split(",") if isinstance(v, str) else v)]


class ExpectedAttempt(Model):
    """A launch call that must have been made. A key that is left out matches everything."""

    pool: Text | None = None
    zone: PlaceName | None = None
    market: Market | None = None
    node_type: Text | None = None
    instance_type: PlaceName | None = None
    count: Count | None = None
    outcome: Annotated[_OUTCOMES, any_spelling(_OUTCOMES)] | None = None

    @model_validator(mode="after")
    def _says_something(self) -> "ExpectedAttempt":
        if not self.model_dump(exclude_none=True):
            raise ValueError("is empty. Write it like `{pool: spot, outcome: stockout}`.")
        return self


class Expect(Model):
    """What must hold of a rehearsal. Its figures are ceilings."""

    attempts: tuple[ExpectedAttempt, ...] = ()  # in this order; others may come between
    launch_calls: Count | None = None
    seconds_to_capacity: Annotated[dict[str, Seconds], BeforeValidator(_by_work)] = {}
    usd: Amount | None = None
    ran_in: Annotated[dict[str, _Places], BeforeValidator(_by_work)] = {}
    finished: bool = True
