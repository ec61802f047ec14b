"""What a scenario shares with the sections that clouds add to it."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ray_fallback_provider.config.values import Count, Model, PlaceName, Text, any_spelling

_PartitionState = Literal["up", "down", "drain", "inactive"]
_REGION = (
    r"(?:(?:af|ap|ca|cn|eu|il|me|mx|sa|us)(?:-[a-z]+)+-\d+"
    r"|(?:africa|asia|australia|europe|me|northamerica|southamerica|us)-[a-z]+\d+)"
)


# An entry that can match nothing would pass for plenty of capacity, so each way to write one is refused.
def _one_name(value: Any) -> Any:
    if isinstance(value, list) or (isinstance(value, str) and re.search(r"[\s,*]", value.strip())):
        raise ValueError("takes one name, with no pattern. Write an entry for each.")
    return value


def _not_a_region(zone: str) -> str:
    if re.fullmatch(_REGION, zone):
        raise ValueError(
            f"`{zone}` is a region, not a zone. Write `region: {zone}`, or name one of its zones."
        )
    return zone


def _not_a_zone(region: str) -> str:
    if re.fullmatch(f"{_REGION}-?[a-z]", region):
        raise ValueError(f"`{region}` is a zone, not a region. Write `zone: {region}`.")
    return region


Name = Annotated[Text, BeforeValidator(_one_name)]
LowerName = Annotated[PlaceName, BeforeValidator(_one_name)]
ZoneName = Annotated[LowerName, AfterValidator(_not_a_region)]
RegionName = Annotated[LowerName, AfterValidator(_not_a_zone)]
Positive = Annotated[Count, Field(ge=1)]


class Partition(Model):
    """A Slurm partition of `nodes` like hosts, each with `gpus` GPUs."""

    nodes: Positive = 1
    gpus: Count = 0
    cpus: Positive | None = None
    busy: bool = False
    state: Annotated[_PartitionState, any_spelling(_PartitionState)] = "up"
    max_minutes: Positive | None = None


class ScenarioSection(Model):
    """The part of a scenario that stands under a cloud's name."""

    def named_partitions(self) -> Mapping[str, Partition]:
        """What it has under `partitions`."""
        return {}

    def calm(self) -> "ScenarioSection":
        """The same, with nothing in it that keeps a node from starting."""
        return self
