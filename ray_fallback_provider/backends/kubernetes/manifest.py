"""A file with a RayCluster, RayJob or RayService, read as a cluster file whose problems have its lines."""

import re
import subprocess
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ray_fallback_provider.backends.kubernetes import check, conversion, translation
from ray_fallback_provider.backends.kubernetes.translation import ANNOTATION_PATH, MIN_WORKERS
from ray_fallback_provider.config.checks.subject import NODE_TYPES, PROVIDER
from ray_fallback_provider.config.document import Document, Manifest, parse_documents
from ray_fallback_provider.config.errors import MALFORMED, ConfigError, KeyPath, Problem

# For each kind: where its RayCluster's spec is, and where its status names the RayCluster.
_KINDS: dict[str, tuple[KeyPath, str]] = {
    "RayCluster": (("spec",), ".metadata.name"),
    "RayJob": (("spec", "rayClusterSpec"), ".status.rayClusterName"),
    "RayService": (("spec", "rayClusterConfig"), ".status.activeServiceStatus.rayClusterName"),
}
_LOOKS_LIKE_ONE = re.compile(r"""(^|[{,]|- )\s*["']?apiVersion["']?\s*:\s*["']?ray\.io/""", re.MULTILINE)
_GROUP_KEYS = {"max_workers": "maxReplicas", "idle_timeout_s": "idleTimeoutSeconds"}
_KUBECTL_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class RayManifest(Manifest):
    """`data` is the cluster config that the object stands for, and `root` is the object as it is written."""

    source: Document  # the object
    cluster: Mapping[str, Any]  # the RayCluster that it is, or makes
    annotation: Document

    def locate(self, problems: Iterable[Problem]) -> list[Problem]:
        return super().locate(map(self._moved, problems))

    def converted(self) -> tuple[str, list[str]]:
        spec_path = _KINDS[self.source.data["kind"]][0]
        if refusals := [_within(spec_path, each) for each in check.refused(self.cluster)]:
            raise self.error(refusals)
        return conversion.convert(self.source, self.cluster, spec_path)

    def run_on_head(self, script: Callable[[str], str], name: str | None) -> tuple[str, str]:
        kind, metadata = self.source.data["kind"], self.cluster["metadata"]
        space = [f"--namespace={metadata['namespace']}"] if "namespace" in metadata else []
        owner = f"{kind.lower()}/{self.data['cluster_name']}"
        name = name or _kubectl("get", *space, owner, f"--output=jsonpath={{{_KINDS[kind][1]}}}")
        selector = f"--selector=ray.io/cluster={name},ray.io/node-type=head"
        running = "--field-selector=status.phase=Running"
        if not (heads := name and _kubectl("get", *space, "pods", selector, running, "--output=name")):
            raise OSError(f"{owner} has no running head pod")
        where = (*space, heads.split()[0], "--container=autoscaler")
        return name, _kubectl("exec", *where, "--", "sh", "-c", f"{script(name)}; true")

    def _moved(self, problem: Problem) -> Problem:
        """From a key of the config to the key of the manifest that it came from."""
        path, spec_path = problem.path, _KINDS[self.source.data["kind"]][0]
        problem = replace(
            problem, message=_in_its_words(problem.message), remedy=_in_its_words(problem.remedy)
        )
        if path[:1] == NODE_TYPES and path[2:3] == (MIN_WORKERS,):
            path = (*PROVIDER, MIN_WORKERS, path[1])
        if path[:1] == PROVIDER:
            line = _line_in(self.source, self.annotation.line_of(path[1:]))
            return replace(problem, path=(*ANNOTATION_PATH, *path[1:]), line=line)
        if path[:1] == NODE_TYPES:
            groups: dict[tuple, tuple] = {(name,): at for at, name, _ in check.groups_of(self.cluster)}
            inner = (_GROUP_KEYS.get(str(key), key) for key in path[2:])
            return _within(spec_path, replace(problem, path=(*groups.get(path[1:2], ("spec",)), *inner)))
        return problem


def read(text: str, file: str) -> RayManifest | None:
    """None for any other file. Raises ConfigError."""
    if not _LOOKS_LIKE_ONE.search(text):
        return None
    documents = [each for each in parse_documents(text, file) if isinstance(each.data, dict)]
    if any("provider" in each.data for each in documents):
        return None  # a cluster file that quotes a manifest
    source = _the_object(documents, file)
    spec_path, spec = _KINDS[source.data["kind"]][0], source.data
    for key in spec_path:
        spec = spec.get(key) if isinstance(spec, dict) else None
    if not spec:
        raise source.error(
            [Problem(spec_path, "is missing", "Give the manifest that describes the cluster.")]
        )
    cluster = {"metadata": source.data.get("metadata"), "spec": spec}
    try:
        own = [_within(spec_path, each) for each in (*check.refused(cluster), *check.not_switched(cluster))]
        annotation = translation.read_annotation(cluster)
        config, problems = translation.translate(cluster, annotation.data or {})
        warnings = tuple(_within(spec_path, each) for each in check.warnings(cluster, config))
    except ConfigError as error:
        moved = (replace(p, path=ANNOTATION_PATH, line=_line_in(source, p.line or 1)) for p in error.problems)
        raise source.error(moved) from None
    except (*MALFORMED, IndexError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        remedy = "`kubectl apply --dry-run=server` names the field."
        raise source.error([Problem(spec_path, f"is not a valid RayCluster ({why})", remedy)]) from None
    problems += [replace(each, path=(*PROVIDER, *each.path)) for each in annotation.problems]
    # Kubernetes reads 0755 as octal on purpose, so of the object's own slips only a repeated key counts.
    own += [each for each in source.problems if each.message.startswith("repeats")]
    parts: dict[str, Any] = {"source": source, "cluster": cluster, "annotation": annotation}
    return RayManifest(file, text, config, source.root, (*own, *problems), warnings=warnings, **parts)


def _the_object(documents: list[Document], file: str) -> Document:
    found = [each for each in documents if str(each.data.get("kind")) in _KINDS]
    if len(found) == 1:
        return found[0]
    if lists := [each for each in documents if not found and str(each.data.get("kind")).endswith("List")]:
        remedy = "Give its one Ray cluster alone, as `kubectl get raycluster NAME -o yaml` prints it."
        raise lists[0].error([Problem(("kind",), f"a {lists[0].data['kind']} is not read", remedy)])
    if not found:
        problem = Problem((), "holds no RayCluster, RayJob or RayService", "Give a file that has one.")
        raise ConfigError([problem], file)
    raise found[1].error([Problem(("kind",), "is the file's second Ray cluster", "Give each its own file.")])


def _in_its_words(text: str) -> str:
    return text.replace("the node type's `max_workers", "the group's `max_workers").replace(
        "`max_workers", "`maxReplicas"
    )


def _within(spec_path: KeyPath, problem: Problem) -> Problem:
    return replace(problem, path=(*spec_path, *problem.path[1:])) if problem.path[0] == "spec" else problem


def _line_in(source: Document, line: int) -> int:
    """The file's line for a line of the annotation. Only a `|` block keeps its lines."""
    key = source.line_of(ANNOTATION_PATH)
    return key + line if re.search(r":\s+\|", source.text.split("\n")[key - 1]) else key


def _kubectl(*words: str) -> str:
    try:
        done = subprocess.run(["kubectl", *words], capture_output=True, text=True, timeout=_KUBECTL_SECONDS)
    except FileNotFoundError:
        raise OSError("kubectl is not on PATH") from None
    except subprocess.TimeoutExpired:
        raise OSError(f"kubectl gave no answer in {_KUBECTL_SECONDS} s") from None
    if done.returncode:
        raise OSError(f"kubectl says: {done.stderr.strip()}")
    return done.stdout.strip()
