"""The keys of a cluster file and of a scenario that only Slurm has."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from ray_fallback_provider.config.scenario_values import Partition, ScenarioSection
from ray_fallback_provider.config.values import Amount, Count, Model, Text


def _joined(value: Any) -> Any:
    names = value.split(",") if isinstance(value, str) else value
    return ",".join(str(name).strip() for name in names) if isinstance(names, list) else value


class PoolKeys(Model):
    """Which queue a Slurm pool submits to."""

    partition: Annotated[Text, BeforeValidator(_joined, json_schema_input_type=str | list[str])] | None = (
        Field(
            default=None,
            description="The Slurm partition, or a list for Slurm to pick from. Left out, it decides.",
        )
    )
    cluster: Text | None = Field(default=None, description="The Slurm cluster, as for `sbatch --clusters`.")
    interface: Text | None = Field(
        default=None, description="The network interface that Ray uses on Slurm's hosts, such as `ib0`."
    )
    qos: Text | None = Field(default=None, description="The Slurm quality of service.")
    account: Text | None = Field(default=None, description="The Slurm account to charge.")
    constraint: Text | None = Field(
        default=None, description="Slurm node features, as for `sbatch --constraint`."
    )


class ProviderKeys(Model):
    """What holds for all of a cluster's Slurm pools."""

    max_log_bytes: Annotated[Count, Field(gt=0)] = Field(
        default=1 << 30, description="A cap on the logs of each node on Slurm."
    )
    poll_seconds: Annotated[Amount, Field(ge=1, le=3600)] = Field(
        default=60, description="The longest pause between two looks at a quiet Slurm."
    )
    state_dir: Text | None = Field(
        default=None, description="A shared folder for Slurm jobs' files. Left out, `~/.ray-fallback/slurm`."
    )


class Slurm(ScenarioSection):
    """The partitions of a scenario's private Slurm, by name."""

    partitions: dict[str, Partition]

    @field_validator("partitions")
    @classmethod
    def _usable(cls, partitions: dict[str, Partition]) -> dict[str, Partition]:
        if not partitions:
            raise ValueError("is empty. Name a partition, or leave the `slurm` section out.")
        for name in partitions:
            if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
                raise ValueError(f"{name!r} cannot name a partition. Use letters, digits, `_`, `-` and `.`.")
        return partitions

    def named_partitions(self) -> dict[str, Partition]:
        return self.partitions

    def calm(self) -> "Slurm":
        free = {"busy": False, "state": "up"}
        return Slurm(
            partitions={name: each.model_copy(update=free) for name, each in self.partitions.items()}
        )


class ScenarioKeys(Model):
    """A scenario's Slurm."""

    slurm: Slurm | None = None
