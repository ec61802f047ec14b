"""Slips in the top-level keys of a `node_config`. A key that is like no known one is left to the cloud."""

from collections.abc import Iterator, Mapping
from typing import Any

from ray_fallback_provider.config.errors import KeyPath, Problem
from ray_fallback_provider.config.models import Cloud
from ray_fallback_provider.config.spelling import closest

# The parameters of EC2's RunInstances, with Ray's `SubnetIds`; the fields of a GCE instance that can be set.
KNOWN_KEYS: dict[Cloud, frozenset[str]] = {
    "aws": frozenset(
        """AdditionalInfo BlockDeviceMappings CapacityReservationSpecification ClientToken CpuOptions
        CreditSpecification DisableApiStop DisableApiTermination DryRun EbsOptimized ElasticGpuSpecification
        ElasticInferenceAccelerators EnablePrimaryIpv6 EnclaveOptions HibernationOptions IamInstanceProfile
        ImageId InstanceInitiatedShutdownBehavior InstanceMarketOptions InstanceType Ipv6AddressCount
        Ipv6Addresses KernelId KeyName LaunchTemplate LicenseSpecifications MaintenanceOptions MaxCount
        MetadataOptions MinCount Monitoring NetworkInterfaces NetworkPerformanceOptions Operator Placement
        PrivateDnsNameOptions PrivateIpAddress RamdiskId SecondaryInterfaces SecurityGroupIds SecurityGroups
        SubnetId SubnetIds TagSpecifications UserData""".split()  # noqa: SIM905
    ),
    "gcp": frozenset(
        """advancedMachineFeatures canIpForward confidentialInstanceConfig deletionProtection description
        disks displayDevice guestAccelerators hostname instanceEncryptionKey keyRevocationActionType labels
        machineType metadata minCpuPlatform networkInterfaces networkPerformanceConfig params
        privateIpv6GoogleAccess reservationAffinity resourcePolicies scheduling serviceAccounts
        shieldedInstanceConfig shieldedInstanceIntegrityPolicy sourceInstanceTemplate sourceMachineImage
        sourceMachineImageEncryptionKey tags""".split()  # noqa: SIM905
    ),
    "slurm": frozenset({"sbatch"}),
}


def problems(path: KeyPath, node_config: Mapping[str, Any], cloud: Cloud) -> Iterator[Problem]:
    for key in node_config:
        if key in KNOWN_KEYS[cloud]:
            continue
        other = next((name for name, keys in KNOWN_KEYS.items() if key in keys), None)
        if meant := closest(key, sorted(KNOWN_KEYS[cloud]), 0.85):
            yield Problem((*path, key), "unknown key", f"Did you mean `{meant}`?")
        elif other:
            remedy = f"Remove it, or move it to a node type or pool of `cloud: {other}`."
            yield Problem(
                (*path, key), f"is a key of `{other}`, but this node_config is for `{cloud}`", remedy
            )
