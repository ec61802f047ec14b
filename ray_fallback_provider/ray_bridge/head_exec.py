"""Runs a command on a cluster's head through `ray exec`, which knows its SSH key, proxy and container."""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import uuid

from ray_fallback_provider.config.document import FilePath

TIMEOUT_SECONDS = 180.0


class HeadUnreachable(Exception):
    """The message says why, in words for the user."""


def run_on_head(
    cluster_file: FilePath, script: str, cluster_name: str | None = None, timeout: float = TIMEOUT_SECONDS
) -> str:
    """The output of the shell `script`. No head is ever started for it."""
    # Ray's messages, a login banner and the terminal's carriage returns all share the output.
    mark = uuid.uuid4().hex
    fenced = f"printf '\\n%s-%s\\n' begin {mark}; {script}; printf '\\n%s-%s\\n' end {mark}"
    rename = [] if cluster_name is None else [f"--cluster-name={cluster_name}"]
    command = [*_ray(), "exec", *rename, "--", str(cluster_file), fenced]
    # Files, not pipes: SSH leaves a master process behind, which would hold a pipe open.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        try:
            # With no stdin, `ssh -tt` leaves the user's terminal and Ctrl-C alone.
            subprocess.run(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, timeout=timeout)
        except subprocess.TimeoutExpired:
            raise HeadUnreachable(f"the head did not answer in {timeout:g} seconds") from None
        out.seek(0)
        err.seek(0)
        output, errors = (stream.read().decode(errors="replace").replace("\r", "") for stream in (out, err))
    found = re.search(f"\nbegin-{mark}\n(.*)\nend-{mark}\n", output, re.DOTALL)
    if found is None:
        raise HeadUnreachable(_why(f"{output}\n{errors}", mark))
    return found[1]


def _ray() -> list[str]:
    """This Python's Ray, which can load this package; the one on PATH may be another's."""
    script = shutil.which("ray", path=sysconfig.get_path("scripts"))
    return [script] if script else [sys.executable, "-m", "ray.scripts.scripts"]


def _why(output: str, mark: str) -> str:
    if re.search(r"Head node of cluster .* not found", output):
        return "the cluster has no head that is up: it is down, or `ray up` has not finished"
    lines = (re.sub(r"\x1b\[[\d;]*m", "", line).strip() for line in output.splitlines())
    said = [line for line in lines if line and mark not in line and "Command failed" not in line]
    return f"`ray exec` failed: {said[-1]}" if said else "`ray exec` failed"
