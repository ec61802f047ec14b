"""What a machine type holds, and which zones sell it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ray_fallback_provider.backends.gce.names import last_part
from ray_fallback_provider.config.labels import ACCELERATOR_RESOURCE

if TYPE_CHECKING:  # `plan` reads this module, also where Google's client is not installed
    from ray_fallback_provider.backends.gce.client import Client

_OBJECT_STORE_SHARE = 0.3  # Ray keeps this much of a node's memory out of the `memory` resource


@dataclass(frozen=True)
class Hardware:
    machine_type: str
    cpus: int
    memory_mib: int
    arm: bool
    gpu: str  # GCE's name
    gpus: int

    @property
    def family(self) -> str:
        family = self.machine_type.split("-")[0]
        return "n1" if family == "custom" else family

    def resources(self, is_head: bool) -> dict[str, int]:
        resources = {"CPU": self.cpus}
        if not is_head:  # as on EC2, the head measures its own
            resources["memory"] = int(self.memory_mib * 2**20 * (1 - _OBJECT_STORE_SHARE))
        if self.gpus:
            resources |= {"GPU": self.gpus, ACCELERATOR_RESOURCE + accelerator_name(self.gpu): 1}
        return resources

    @property
    def quota_group(self) -> str:
        """The name of the regional quota that runs out first."""
        if self.gpus:
            return self.gpu.replace("-tesla", "").replace("-", "_").upper() + "_GPUS"
        return "CPUS" if self.family in ("n1", "e2", "f1", "g1") else f"{self.family.upper()}_CPUS"


def accelerator_name(gpu: str) -> str:
    """Ray's name for a card. As on EC2, it says nothing of the card's memory."""
    return re.sub(r"^nvidia-(tesla-)?|-(mega|vws|\d+gb)\b", "", gpu).upper()


def attached_gpus(node_config: Mapping[str, Any]) -> tuple[str, int]:
    cards = [card for card in node_config.get("guestAccelerators", ()) if card.get("acceleratorCount")]
    return (last_part(cards[0]["acceleratorType"]), cards[0]["acceleratorCount"]) if cards else ("", 0)


class Catalog:
    def __init__(self, client: "Client") -> None:
        self._client = client
        self._known: dict[tuple[str, str, str], Any] = {}

    def hardware(self, node_config: Mapping[str, Any], zone: str) -> Hardware | None:
        """None where the zone does not sell this machine with these GPUs."""
        machine = self._find("MachineTypes", zone, "machine_type", node_config["machineType"])
        if machine is None:
            return None
        gpu, gpus = attached_gpus(node_config)
        if machine.accelerators:
            built_in = machine.accelerators[0]
            gpu, gpus = gpu or built_in.guest_accelerator_type, built_in.guest_accelerator_count
        elif gpus:
            card = self._find("AcceleratorTypes", zone, "accelerator_type", gpu)
            if card is None or gpus > card.maximum_cards_per_instance:
                return None
        arm = machine.architecture == "ARM64"
        return Hardware(node_config["machineType"], machine.guest_cpus, machine.memory_mb, arm, gpu, gpus)

    def _find(self, service: str, zone: str, field: str, name: str) -> Any | None:
        key = (service, zone, name)
        if key not in self._known:
            self._known[key] = self._client.find(service, "get", zone=zone, **{field: name})
        return self._known[key]
