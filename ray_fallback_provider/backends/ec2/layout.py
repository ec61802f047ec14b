"""What a cluster file says about where its node types run, read for one region."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ray_fallback_provider.backends.ec2.api import Api, Json
from ray_fallback_provider.backends.ec2.network import Network
from ray_fallback_provider.backends.ec2.node_config import (
    named_groups,
    named_subnets,
    read_template,
    subnet_key,
)
from ray_fallback_provider.config.errors import KeyPath
from ray_fallback_provider.config.models import ProviderConfig
from ray_fallback_provider.config.pools import Pool, Site, cloud_of, default_pool, pools_of


@dataclass(frozen=True)
class Layout:
    config: Mapping[str, Any]
    provider: ProviderConfig
    home: Site | None  # the head's, if it is on AWS

    @classmethod
    def before_bootstrap(cls, config: Mapping[str, Any], provider: ProviderConfig) -> "Layout":
        if cloud_of(config["available_node_types"][config["head_node_type"]]["node_config"]) != "aws":
            return cls(config, provider, None)
        sites = (pool.site for pool in (default_pool(provider), *pools_of(provider)))
        return cls(
            config, provider, next((site for site in sites if site.cloud == "aws" and site.region), None)
        )

    @property
    def head_type(self) -> str:
        return self.config["head_node_type"]

    @property
    def head_has_rays_role(self) -> bool:
        """Ray's default role may pass no instance profile, unless it is the one for CloudWatch."""
        own = self.node_config(self.head_type).keys() & {"IamInstanceProfile", "LaunchTemplate"}
        return self.home is not None and not own and not self.provider.cloudwatch

    def node_config(self, name: str) -> Json:
        return self.config["available_node_types"][name]["node_config"]

    def pools(self, site: Site) -> list[Pool]:
        return [pool for pool in pools_of(self.provider) if pool.site == site]

    def zones(self, site: Site) -> list[str]:
        """Every zone of this site that the file names."""
        pools = [default_pool(self.provider), *self.pools(site)]
        return list(dict.fromkeys(zone for pool in pools if pool.site == site for zone in pool.zones))

    def origin(self, name: str, otherwise: Site) -> Site:
        """The site whose ids a node type's node_config holds: home if it runs there, or else its first."""
        sites = [pool.site for pool in pools_of(self.provider) if pool.admits(name, self.node_config(name))]
        listed_nowhere = all(name not in (pool.node_types or ()) for pool in pools_of(self.provider))
        if self.home and (name == self.head_type or self.home in sites or listed_nowhere):
            return self.home
        return next(iter(sites), otherwise)

    def home_vpc(self, api: Api, network: Network) -> str | None:
        """The VPC that the file's own subnets and groups are in, found in the order of Ray's bootstrap."""
        assert self.home
        head, *others = self._home_configs(api, self.home)
        workers = [entry for entry in others if entry[0][0] == "available_node_types"]
        pools = [entry for entry in others if entry not in workers]
        for entries in ([head], workers, pools):
            for path, config in entries:
                if groups := named_groups(config):
                    return network.groups(groups, (*path, "SecurityGroupIds"))[0]["VpcId"]
            for path, config in reversed(entries):
                if subnets := named_subnets(config):
                    zones = self.zones(self.home) if entries is not pools else self.pools(self.home)[0].zones
                    return network.subnets(subnets, zones, (*path, subnet_key(config)))[0]["VpcId"]
        return None

    def _home_configs(self, api: Api, home: Site) -> Iterator[tuple[KeyPath, Json]]:
        for name in dict.fromkeys([self.head_type, *self.config["available_node_types"]]):
            own, path = self.node_config(name), ("available_node_types", name, "node_config")
            if cloud_of(own) == "aws" and self.origin(name, home) == home:
                reference = own.get("LaunchTemplate")
                template = read_template(api, reference, (*path, "LaunchTemplate")) if reference else {}
                yield path, {**template, **own}
        for pool in self.pools(home)[:1]:
            yield (*pool.path, "node_config"), dict(pool.node_config)
