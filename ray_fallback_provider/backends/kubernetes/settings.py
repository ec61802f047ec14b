"""The keys of a cluster file and of a scenario that only Kubernetes has."""

from typing import Annotated, Literal

from pydantic import Field
from typing_extensions import TypedDict

from ray_fallback_provider.config.scenario_values import RegionName, ScenarioSection, ZoneName
from ray_fallback_provider.config.times import Seconds
from ray_fallback_provider.config.values import Amount, Count, Model, Text, any_spelling, closed, with_keys

PENDING_SECONDS = 300.0  # a new GPU node takes minutes
MAX_PENDING_SECONDS = 900.0  # also for a node that is on its way: cluster-autoscaler gives it up by then

_Platform = Literal["karpenter", "eks", "gke", "aks"]


@closed
class Toleration(TypedDict, total=False):
    """One entry of a pod's `tolerations`."""

    key: str
    operator: Literal["Equal", "Exists"]
    value: str
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]
    tolerationSeconds: int


class PoolKeys(Model):
    """Which nodes the pods of a Kubernetes pool may run on."""

    platform: Annotated[_Platform, any_spelling(_Platform)] | None = Field(
        default=None,
        description="`karpenter`, `eks`, `gke` or `aks`: which node labels mean the market and node pool.",
    )
    node_pool: Text | None = Field(default=None, description="The platform's node pool or node group.")
    node_selector: dict[str, str] | None = Field(
        default=None, description="Added to the `nodeSelector` of the pool's pods."
    )
    tolerations: tuple[Annotated[dict, with_keys(Toleration)], ...] | None = Field(
        default=None, description="Added to the `tolerations` of the pool's pods."
    )
    queue: Text | None = Field(default=None, description="The Kueue LocalQueue that admits the pool's pods.")
    pending_seconds: Annotated[Amount, Field(gt=0, le=MAX_PENDING_SECONDS)] | None = Field(
        default=None,
        description="How long a pod may wait for a node or its queue before that counts as a shortage. "
        f"Left out, {PENDING_SECONDS:g}.",
    )


class ProviderKeys(Model):
    """What holds for all of a cluster's Kubernetes pools."""

    namespace: Text | None = Field(
        default=None, description="The RayCluster's namespace. It is taken from the manifest."
    )


class Kubernetes(ScenarioSection):
    """A sandbox's Kubernetes cluster. `capacity` says where it can add nodes, by the worker group's name."""

    platform: _Platform = "karpenter"
    region: RegionName = "us-east-1"
    zones: tuple[ZoneName, ...] = ("us-east-1a", "us-east-1b", "us-east-1c")
    node_seconds: Seconds = 0  # from an unschedulable pod until its node is there
    events: bool = True  # whether the autoscaler may list them
    quota: dict[str, str | Count] = {}  # the `hard` limits of a ResourceQuota in the namespace `default`
    queues: dict[str, Count] = {}  # how many pods each of Kueue's queues admits


class ScenarioKeys(Model):
    """A scenario's Kubernetes."""

    kubernetes: Kubernetes | None = None
