"""The `provider` section of a cluster file."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Cloud = Literal["aws", "gcp", "slurm"]
Market = Literal["on-demand", "spot", "reserved"]
Rule = Literal["pool", "fit", "priority", "price", "span", "zone"]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]

DEFAULT_RANK_BY: tuple[Rule, ...] = ("pool", "fit", "priority", "price", "span", "zone")


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class PoolSettings(Model):
    """Keys that a pool takes from `provider` when it leaves them out."""

    cloud: Cloud | None = None
    region: str | None = None
    project_id: str | None = None
    zones: tuple[str, ...] | None = None
    market: Market | None = None
    wait_seconds: Amount | None = None
    reservation_ids: tuple[str, ...] | None = None
    placement_group: Literal["cluster"] | None = None
    node_config: dict[str, Any] | None = None
    ssh_user: str | None = None
    partition: str | None = None
    qos: str | None = None
    account: str | None = None
    constraint: str | None = None


class PoolConfig(PoolSettings):
    """One entry of `provider.pools`, as written."""

    name: str
    node_types: tuple[str, ...] | None = None
    max_nodes: int | None = Field(None, ge=0)
    prices: dict[str, Amount] = {}


class ProviderConfig(PoolSettings):
    """The `provider` section, as written."""

    type: Literal["external"] = "external"
    module: str = "ray_fallback_provider.FallbackNodeProvider"
    availability_zone: str | None = None
    pools: tuple[PoolConfig, ...] | None = None
    rank_by: tuple[Rule, ...] = DEFAULT_RANK_BY
    prices: dict[str, Amount] = {}
    max_usd_per_hour: Amount | None = None
    max_gpus: int | None = Field(None, ge=0)
    gang_scope: Literal["region", "zone"] = "region"
    gang_hold_seconds: Amount = 0
    join_timeout_seconds: float = Field(1500, gt=0)
    pack: bool = True
    defragment: bool = False
    return_after_minutes: Amount | None = None
    max_log_bytes: int = Field(1 << 30, gt=0)

    # Keys of Ray's own providers, with the meaning that they have there.
    cache_stopped_nodes: bool | None = None
    use_internal_ips: bool = False
    use_external_head_ip: bool = False
    security_group: dict[str, Any] | None = None
    key_pair: dict[str, Any] | None = None
    aws_credentials: dict[str, Any] | None = Field(None, repr=False)
    gcp_credentials: dict[str, Any] | None = Field(None, repr=False)
    cloudwatch: dict[str, Any] | None = None
    disable_node_updaters: bool = False
    disable_launch_config_check: Literal[True] = True
    foreground_node_launch: bool = False
    worker_liveness_check: bool = True
