"""Where `ray-fallback status` gets a report: from this machine if it is the head, or else from the head."""

import shlex
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from pydantic import ValidationError

from ray_fallback_provider.cli.status_view import Status
from ray_fallback_provider.launching import runtime
from ray_fallback_provider.launching.report import REPORT_FILE, Report
from ray_fallback_provider.ray_bridge.head_exec import HeadUnreachable, run_on_head


class NoReport(Exception):
    """The message says why there is none, and what to do."""


def _folder(cluster_name: str) -> Path:
    return runtime.current().state_dir(cluster_name)


def local_clusters() -> list[str]:
    """Those that have left a report here. Heads on Slurm share a home, so there may be several."""
    pattern = _folder("")
    reports = pattern.parent.glob(f"{pattern.name}*/{REPORT_FILE}")
    return sorted(unquote(path.parent.name.removeprefix(pattern.name)) for path in reports)


def from_here(cluster_name: str) -> Status:
    path = _folder(cluster_name) / REPORT_FILE
    try:
        text = path.read_bytes()
    except OSError as error:
        remedy = "Away from the head, give the cluster file: `ray-fallback status cluster.yaml`."
        raise NoReport(f"No report at {path} ({error.strerror}). {remedy}") from None
    return Status(_parse(text), runtime.current().clock.now())


def from_anywhere(cluster_file: Path, cluster_name: str, renamed: bool) -> Status:
    with suppress(NoReport):
        if not (local := from_here(cluster_name)).stale:
            return local
    try:
        output = run_on_head(cluster_file, reading_script(cluster_name), cluster_name if renamed else None)
    except HeadUnreachable as error:
        raise NoReport(f"No report from cluster {cluster_name}: {error}.") from None
    return parse_reading(output, cluster_name)


def reading_script(cluster_name: str) -> str:
    """Prints the head's time and its report. Plain shell, so that it needs no Python on the head's PATH."""
    root = f'"${{{runtime.STATE_DIR_VARIABLE}:-$HOME/.ray-fallback}}"'
    return f"date +%s; cat {root}/{shlex.quote(_folder(cluster_name).name)}/{REPORT_FILE} 2>/dev/null"


def parse_reading(output: str, cluster_name: str) -> Status:
    now, _, text = output.partition("\n")
    if not text.strip():
        raise NoReport(
            f"The head of cluster {cluster_name} is up, but its autoscaler has written no report. If that "
            f"lasts "
            "over a minute, read monitor.log and monitor.err in Ray's logs on the head."
        )
    return Status(_parse(text), float(now))


def _parse(text: str | bytes) -> Report:
    try:
        return Report.model_validate_json(text)
    except ValidationError:
        raise NoReport(
            "The report is damaged, or was written by another version of ray-fallback. "
            "Run `ray-fallback status` on the head, or `ray up` to bring the head to this version."
        ) from None
