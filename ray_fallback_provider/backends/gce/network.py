"""Which subnet a pool's VMs join. A network spans all regions, but a subnet lies in one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ray_fallback_provider.backends.gce.client import Client
from ray_fallback_provider.backends.gce.names import last_part, part_after
from ray_fallback_provider.config.errors import ConfigError, KeyPath

Interface = dict[str, Any]


class Networks:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._subnets: dict[tuple[str, str], list[Any]] = {}

    def default(self, path: KeyPath, warn: Callable[[str], None]) -> list[Interface]:
        """Stock Ray's choice: the region's first subnet, and a public address."""
        subnets = self._usable(self._client.project, self._client.region)
        if not subnets:
            raise self._no_subnet(f"project {self._client.project}", path)
        if len({subnet.network for subnet in subnets}) > 1:
            warn(
                f"{self._client.region} has several networks; its nodes join the subnet {subnets[0].name}."
                " Set networkInterfaces in node_config to choose another."
            )
        access = {"name": "External NAT", "type": "ONE_TO_ONE_NAT"}
        return [{"subnetwork": subnets[0].self_link, "accessConfigs": [access]}]

    def in_region(self, interfaces: Sequence[Mapping[str, Any]], path: KeyPath) -> list[Interface]:
        """The same networks, through their subnets in this region."""
        return [self._moved(dict(interface), path) for interface in interfaces]

    def exists(self, url: str) -> bool:
        return self._find(url) is not None

    def _moved(self, interface: Interface, path: KeyPath) -> Interface:
        url = interface.get("subnetwork", "")
        if part_after("regions", url) in (None, self._client.region):
            return interface
        old = self._find(url)
        if old is None:
            raise ConfigError.at(path, f"there is no subnet {url}", "Check its name, region and project.")
        project = part_after("projects", url) or self._client.project
        sisters = [s for s in self._usable(project, self._client.region) if s.network == old.network]
        if not sisters:
            raise self._no_subnet(f"the network {last_part(old.network)}", path)
        subnet = next((s for s in sisters if s.name == old.name), sisters[0])
        return without_addresses(interface) | {"subnetwork": subnet.self_link}

    def _find(self, url: str) -> Any | None:
        return self._client.find(
            "Subnetworks",
            project=part_after("projects", url) or self._client.project,
            region=part_after("regions", url) or self._client.region,
            subnetwork=last_part(url),
        )

    def _usable(self, project: str, region: str) -> list[Any]:
        if (project, region) not in self._subnets:
            subnets = self._client.list_all("Subnetworks", project=project, region=region)
            # The others are kept for load balancers and the like.
            self._subnets[project, region] = [
                subnet for subnet in subnets if subnet.purpose in ("", "PRIVATE", "PRIVATE_RFC_1918")
            ]
        return self._subnets[project, region]

    def _no_subnet(self, owner: str, path: KeyPath) -> ConfigError:
        return ConfigError.at(
            path,
            f"{owner} has no subnet in {self._client.region}",
            "Create one, or name one under networkInterfaces in this pool's node_config.",
        )


def without_addresses(interface: Mapping[str, Any]) -> Interface:
    """A fixed address belongs to one VM in one region."""
    kept = {key: value for key, value in interface.items() if key != "networkIP"}
    if "accessConfigs" in kept:
        kept["accessConfigs"] = [
            {key: value for key, value in access.items() if key != "natIP"}
            for access in kept["accessConfigs"]
        ]
    return kept
