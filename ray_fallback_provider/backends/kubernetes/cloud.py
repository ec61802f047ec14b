"""Kubernetes, as a KubeRay manifest speaks of it. It is one site, whose zones and regions are node labels."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ray_fallback_provider.backends import part_of
from ray_fallback_provider.backends.description import CloudDescription, LiveConfig, NodeConfig, Traits
from ray_fallback_provider.backends.estimate import Estimate
from ray_fallback_provider.backends.kubernetes import check, manifest, settings, setup, translation
from ray_fallback_provider.config.bootstrapped import OfferingGroup
from ray_fallback_provider.config.checks.subject import Subject
from ray_fallback_provider.config.document import Manifest
from ray_fallback_provider.config.errors import MALFORMED, ConfigError, Problem
from ray_fallback_provider.config.pools import Pool, Site


class Kubernetes(CloudDescription):
    """A node_config names one of a RayCluster's worker groups. It is made from the manifest."""

    name = setup.SITE.cloud
    traits = Traits(
        "Kubernetes",
        starts_own_raylet=True,
        needs_install=False,
        launch_seconds=1500,
        limit_key="maxReplicas",
    )
    backend_path = "compute.KubernetesBackend"
    synonyms = {"nodeselector": "node_selector", "nodepool": "node_pool", "nodegroup": "node_pool"}
    machine_key = translation.MACHINE_KEY
    node_config_keys = (machine_key, "node_selector", "node_terms", "template")
    all_markets = ("on-demand", "spot")
    not_offered = "its node selector, affinity or labels rule out pool {}"
    region_pattern = setup.SITE.region
    call_seconds = settings.PENDING_SECONDS / 10  # a node autoscaler's answer, where events may be read

    def site(self, region: str, own_keys: Mapping[str, Any]) -> Site:
        return setup.SITE

    def may_have_zone(self, pool: Pool, zone: str) -> bool:
        return True

    def instance_type(self, node_type: str, node_config: NodeConfig) -> str:
        return node_type

    def pool_problems(self, subject: Subject, pool: Pool) -> Iterator[Problem]:
        return check.pool_problems(subject, pool)

    def estimate(self, estimate: Estimate, config: Mapping[str, Any], pool: Pool, name: str) -> OfferingGroup:
        return setup.offering_group(config, pool, name, estimate.selected)

    def read_manifest(self, text: str, file: str) -> Manifest | None:
        return manifest.read(text, file)

    def follow(self, name: str, namespace: str) -> Callable[[], LiveConfig]:
        client = part_of(self.name, "client").Client(name, namespace)

        def read() -> LiveConfig:
            cluster = client.cluster()
            keys = translation.read_annotation(cluster).data or {}
            try:
                config, problems = translation.translate(cluster, keys)
                problems += check.refused(cluster)
            except (*MALFORMED, IndexError) as error:
                raise ConfigError.at(("spec",), f"cannot be read ({error!r})", "Correct it.") from None
            if problems:
                raise ConfigError(problems)
            return LiveConfig(config, translation.places_in_use(cluster))

        return read


DESCRIPTION = Kubernetes()
