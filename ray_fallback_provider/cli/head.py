"""Gets the answer of a command that needs the head's files, on the head or from elsewhere."""

import json
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from ray_fallback_provider.cli import output, status_sources
from ray_fallback_provider.cli.status_sources import NoReport
from ray_fallback_provider.config.times import seconds_in

Json = dict[str, Any]

cluster_file_argument = click.argument("cluster_file", required=False, type=click.Path(path_type=Path))
cluster_name_option = click.option(
    "--cluster-name", "-n", help="The name given to `ray up`, if it is not the file's."
)


class Duration(click.ParamType):
    """A length of time such as `90s`, `15m`, `6h` or `4d`, in seconds."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if (seconds := seconds_in(str(value))) is None:
            self.fail(f"write it like 90s, 15m, 6h or 4d, not {output.printable(value)!r}")
        return seconds


def answer(
    cluster_file: Path | None,
    cluster_name: str | None,
    here: Callable[[str], Json],
    arguments: Sequence[str],
    as_json: bool,
) -> Json:
    """`here(cluster name)` on the head. Elsewhere, the JSON that `ray-fallback ARGUMENTS` prints there.

    Exits with 1 if the head cannot be asked.
    """
    try:
        with output.reporting_errors(as_json):
            return _answer(cluster_file, cluster_name, here, arguments)
    except (NoReport, OSError) as error:
        if as_json:
            output.print_json({"error": str(error)})
        else:
            output.say(str(error), colour="red", err=True)
        raise click.exceptions.Exit(output.FOUND_A_PROBLEM) from None


def _answer(
    cluster_file: Path | None, name: str | None, here: Callable[[str], Json], arguments: Sequence[str]
) -> Json:
    if cluster_file is None:
        return here(name or status_sources.only_local_cluster())
    cluster = status_sources.FromCluster(cluster_file, name)
    with suppress(NoReport):
        if not status_sources.from_here(cluster.name).stale:
            return here(cluster.name)
    try:
        _, text = cluster.run(
            lambda name: shlex.join(["ray-fallback", *arguments, "--json", f"--cluster-name={name}"])
        )
    except NoReport:
        if cluster.name in status_sources.local_clusters():  # its head shared this home, and has ended
            return here(cluster.name)
        raise
    try:
        found = json.loads(text[text.index("{") :])
    except ValueError:
        remedy = "`ray up` brings it to this version of ray-fallback"
        raise NoReport(f"The head could not run `ray-fallback {arguments[0]}`: {remedy}.") from None
    if "error" in found:
        raise NoReport(found["error"])
    return found
