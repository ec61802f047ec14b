"""`ray-fallback check --cloud` for one pool. It only reads."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ray_fallback_provider.backends.errors import Cause, CloudError
from ray_fallback_provider.backends.gce import errors, ssh
from ray_fallback_provider.backends.gce.bootstrap import Bootstrapper
from ray_fallback_provider.backends.gce.client import Client, as_dict
from ray_fallback_provider.backends.gce.names import last_part, part_after
from ray_fallback_provider.config.bootstrapped import OfferingGroup
from ray_fallback_provider.config.errors import ConfigError, KeyPath, Problem
from ray_fallback_provider.config.models import ProviderConfig
from ray_fallback_provider.config.pools import Pool


def problems_of(
    steps: Bootstrapper, provider: ProviderConfig, pool: Pool, node_types: Sequence[str]
) -> list[Problem]:
    client = steps.client
    try:
        zones = steps.zones(pool)
        # What the head reads every round.
        for service in ("Instances", "ZoneOperations"):
            client.call(service, "list", zone=zones[0], max_results=1)
        project = client.call("Projects", "get")
        region = client.call("Regions", "get", region=client.region)
        missing = [r for r in pool.reservation_ids if not any(steps.reservation(r, zone) for zone in zones)]
    except (ConfigError, CloudError) as error:
        return _from(error, pool.path)
    problems = [
        Problem(
            (*pool.path, "reservation_ids"), f"no zone of this pool has a reservation {r}", "Check its name."
        )
        for r in missing
    ]
    for node_type in node_types:
        path = ("available_node_types", node_type, "node_config")
        try:
            if group := steps.group(pool, node_type):
                problems += _missing_things(steps, group, path)
                problems += _quotas(group, pool, [*region.quotas, *project.quotas])
                problems += _price(provider, pool, group)
                problems += _os_login(steps.config, group, project, path)
            elif not steps.sold(pool, config := steps.read(pool, node_type)):
                what = config["machineType"] + (" with these GPUs" if config.get("guestAccelerators") else "")
                remedy = "Check the name, add zones, or leave it out of this pool with node_types."
                problems.append(
                    Problem((*path, "machineType"), f"no zone of pool {pool.name} sells {what}", remedy)
                )
        except (ConfigError, CloudError) as error:
            problems += _from(error, path)
    return list(dict.fromkeys(problems))


def _from(error: ConfigError | CloudError, path: KeyPath) -> list[Problem]:
    if isinstance(error, ConfigError):
        return list(error.problems)
    said = str(error.refusal).removesuffix(errors.CREDENTIALS_HELP).rstrip(". ")
    if error.refusal.verdict == errors.NO_CREDENTIALS:
        return [Problem(path, said, errors.CREDENTIALS_HELP)]
    if error.refusal.verdict.cause is Cause.CONFIG:
        return [Problem(path, said, "docs/gce.md lists the roles that the launcher and the head need.")]
    return [Problem(path, f"Compute Engine could not be asked ({said})", "Try again later.")]


def _missing_things(steps: Bootstrapper, group: OfferingGroup, path: KeyPath) -> Iterator[Problem]:
    for disk in group.node_config.get("disks", ()):
        image = disk.get("initializeParams", {}).get("sourceImage")
        if image and not _image_exists(steps.client, image):
            yield Problem((*path, "disks"), f"there is no image {image}", "See `gcloud compute images list`.")
    for interface in group.node_config["networkInterfaces"]:
        subnet = interface.get("subnetwork")
        if subnet and not steps.networks.exists(subnet):
            remedy = "See `gcloud compute networks subnets list`."
            yield Problem((*path, "networkInterfaces"), f"there is no subnet {subnet}", remedy)


def _image_exists(client: Client, url: str) -> bool:
    project = part_after("projects", url) or client.project
    if family := part_after("family", url):
        return client.find("Images", "get_from_family", project=project, family=family) is not None
    return client.find("Images", project=project, image=last_part(url)) is not None


def _quotas(group: OfferingGroup, pool: Pool, quotas: Sequence[Any]) -> Iterator[Problem]:
    """Quotas too small for even one node. The newest GPUs' quotas are not in this API."""
    if group.market == "reserved":
        return
    limits = {quota.metric: quota.limit for quota in quotas}
    gpus, cpus = group.resources.get("GPU", 0), group.resources["CPU"]
    metric = group.quota_group
    # Spot draws on the standard quota until the project is granted one for it.
    spot_metric = f"PREEMPTIBLE_{metric if gpus else 'CPUS'}"
    if group.market == "spot" and limits.get(spot_metric):
        metric = spot_metric
    for name, needed in ((metric, gpus or cpus), ("GPUS_ALL_REGIONS", gpus)):
        if 0 <= limits.get(name, needed) < needed:
            yield Problem(
                pool.path,
                f"the quota {name} is {limits[name]:g}, and one {group.node_type} node needs {needed}",
                f"Ask Google for more in project {pool.site.project}, for {pool.site.region}.",
            )


def _price(provider: ProviderConfig, pool: Pool, group: OfferingGroup) -> Iterator[Problem]:
    priced = group.market == "reserved" or group.instance_type in {**provider.prices, **pool.prices}
    if provider.max_usd_per_hour is not None and not priced:
        yield Problem(
            ("provider", "max_usd_per_hour"),
            f"the price of {group.instance_type} is unknown, as Compute Engine's API gives none",
            "State it under provider.prices, with any attached GPUs included.",
        )


def _os_login(
    config: Mapping[str, Any], group: OfferingGroup, project: Any, path: KeyPath
) -> Iterator[Problem]:
    shared = ssh.metadata_of({"metadata": as_dict(project.common_instance_metadata)})
    enabled = (shared | ssh.metadata_of(group.node_config)).get("enable-oslogin", "").lower() == "true"
    if enabled and "ssh_private_key" not in config.get("auth", {}):
        yield Problem(
            (*path, "metadata"),
            "OS Login is on, so these VMs would ignore the SSH key that Ray makes",
            "Name a key and user that OS Login knows under auth, or set the item enable-oslogin to FALSE.",
        )
