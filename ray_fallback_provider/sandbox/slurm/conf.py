"""The configuration files of a private Slurm."""

import os
import pwd
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ray_fallback_provider.backends.slurm.settings import Slurm
from ray_fallback_provider.config.errors import ConfigError
from ray_fallback_provider.config.scenario_values import Partition

# Enough for the node types of a production file. Slurm only counts them.
DEFAULT_CPUS = 128
MEMORY_MB = 2 << 20

_SETTINGS = """\
ClusterName=sandbox
SlurmctldHost=localhost({address})
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
CredType=cred/munge
AuthInfo=socket={folder}/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile=/dev/null
SlurmdLogFile=/dev/null
PlugStackConfig={folder}/plugstack.conf
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1024
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=2
ReturnToService=2
MessageTimeout={message_timeout}
KillWait=30
"""
_PLUGIN = """\
function slurm_job_submit(job, partitions, uid)
{}
  return slurm.SUCCESS
end
function slurm_job_modify(job, record, partitions, uid)
  return slurm.SUCCESS
end
"""


@dataclass(frozen=True)
class Host:
    """One slurmd of the private Slurm."""

    name: str
    partition: str


@dataclass(frozen=True)
class SiteProfile:
    """What a site's administrators have added to a plain Slurm."""

    settings: Mapping[str, object] = field(default_factory=dict)  # of slurm.conf, over the plain ones
    partitions: str = ""  # further settings of every partition
    ordinary_user: bool = False  # `sinfo` and `scontrol show` ask as nobody, not as an operator; takes root
    job_submit: str = ""  # the body of a Lua plugin's `slurm_job_submit(job, partitions, uid)`


def hosts_of(slurm: Slurm) -> list[Host]:
    hosts: list[Host] = []
    for index, (name, partition) in enumerate(slurm.partitions.items()):
        if name.lower() == "default":
            raise ConfigError.at(
                ("slurm", "partitions", name),
                "Slurm cannot have a partition of this name",
                "Give it another.",
            )
        for _ in range(partition.nodes):
            hosts.append(Host(f"p{index}-host{len(hosts)}", name))
    return hosts


def cpus_of(partition: Partition) -> int:
    return partition.cpus or DEFAULT_CPUS


def write_conf(
    folder: Path,
    slurm: Slurm,
    address: str,
    ports: Mapping[str, int],
    message_timeout: int,
    site: SiteProfile,
) -> None:
    """`ports` has one for "slurmctld" and one for each host. Every partition starts up."""
    hosts = hosts_of(slurm)
    plain = _SETTINGS.format(
        address=address,
        port=ports["slurmctld"],
        user=pwd.getpwuid(os.getuid()).pw_name,
        folder=folder,
        message_timeout=message_timeout,
    )
    settings = dict(line.split("=", 1) for line in plain.splitlines())
    lines = [f"{key}={value}" for key, value in {**settings, **site.settings}.items()]
    if site.job_submit:
        lines.append("JobSubmitPlugins=lua")
        (folder / "job_submit.lua").write_text(_PLUGIN.format(site.job_submit))
    gres = []
    for host in hosts:
        partition = slurm.partitions[host.partition]
        lines.append(
            f"NodeName={host.name} NodeHostname={host.name} NodeAddr={address} Port={ports[host.name]} "
            f"CPUs={cpus_of(partition)} RealMemory={MEMORY_MB}"
            + (f" Gres=gpu:{partition.gpus}" if partition.gpus else "")
        )
        gres += [f"NodeName={host.name} Name=gpu File={folder}/gpu{i}" for i in range(partition.gpus)]
        (folder / host.name).mkdir()
    for index, (name, partition) in enumerate(slurm.partitions.items()):
        members = ",".join(host.name for host in hosts if host.partition == name)
        lines.append(
            f"PartitionName={name} Nodes={members} Default={'NO' if index else 'YES'} "
            f"MaxTime={partition.max_minutes or 'INFINITE'} {site.partitions}"
        )
    # Slurm wants a device for each GPU. Making one takes root, but a link to one does not.
    for i in range(max(partition.gpus for partition in slurm.partitions.values())):
        (folder / f"gpu{i}").symlink_to("/dev/null")
    (folder / "state").mkdir()
    (folder / "plugstack.conf").touch()
    (folder / "gres.conf").write_text("\n".join(gres) + "\n")
    (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
