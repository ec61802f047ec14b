"""Rules of the layout that import-linter cannot hold."""

import ast
import subprocess
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest

import ray_fallback_provider
from ray_fallback_provider import backends

PACKAGE = Path(ray_fallback_provider.__file__).parent
KNOW_THE_CLOUDS = ("backends", "sandbox")
MAY_NAME = {
    "ray_bridge/stock_aws.py": {"aws"},  # Ray's private AWS modules, which only ray_bridge may import
}


@cache
def modules():
    return {str(p.relative_to(PACKAGE)): ast.parse(p.read_text()) for p in sorted(PACKAGE.rglob("*.py"))}


def neutral_modules():
    return {path: tree for path, tree in modules().items() if path.split("/")[0] not in KNOW_THE_CLOUDS}


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (start + alias.name for alias in node.names)


def public_classes(tree):
    return [node for node in tree.body if isinstance(node, ast.ClassDef) and not node.name.startswith("_")]


def is_private_to_ray(name):
    return name.startswith("ray.autoscaler.v2") or (name.startswith("ray.") and "._" in name)


def test_only_ray_bridge_imports_rays_private_modules():
    users = {path for path, tree in modules().items() if any(map(is_private_to_ray, imported(tree)))}
    assert {path.split("/")[0] for path in users} == {"ray_bridge"}


def cloud_words(tree):
    """The clouds' names and node_config keys that the code acts on. Prose may mention a cloud."""
    names = {*backends.FOLDERS, *backends.FOLDERS.values()}
    keys = {key for c in backends.clouds().values() for key in (c.machine_key, *c.template_keys, *c.secrets)}
    words = {word for name in imported(tree) for word in name.replace("_", ".").split(".")}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            words.add(node.value)
        for field in ("id", "attr", "name", "arg"):
            if isinstance(identifier := getattr(node, field, None), str):
                words |= {identifier, *identifier.lower().split("_")}
    return words & (names | keys)


def test_no_other_folder_names_a_cloud():
    found = {path: words for path, tree in neutral_modules().items() if (words := cloud_words(tree))}
    assert found == MAY_NAME


@pytest.mark.parametrize(
    "code",
    ["cloud == 'slurm'", "from ..backends.ec2 import client", "provider.aws_credentials", "c['machineType']"],
)
def test_each_way_to_name_a_cloud_is_seen(code):
    assert cloud_words(ast.parse(code))


def test_every_public_class_has_a_docstring():
    classes = ((path, node) for path, tree in modules().items() for node in public_classes(tree))
    assert [f"{path}: {node.name}" for path, node in classes if not ast.get_docstring(node)] == []


def test_no_class_name_has_two_meanings():
    homes = defaultdict(list)
    for path, tree in neutral_modules().items():
        for node in public_classes(tree):
            homes[node.name].append(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


@pytest.mark.slow
def test_the_clouds_describe_themselves_with_no_sdk():
    code = "import sys; from ray_fallback_provider import backends; backends.clouds(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "ray_fallback_provider.backends.gce.cloud" in loaded.split()
    assert not {*loaded.split()} & {"ray", "botocore", "google.protobuf", "google.auth", "moto"}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check", "plan", "rehearse"])
def test_an_offline_command_loads_nothing_of_the_sandbox(command):
    examples = PACKAGE.parent / "cluster_configs"
    files = [
        examples / "aws.yaml",
        *([examples / "scenarios/rough_night.yaml"] if command == "rehearse" else []),
    ]
    arguments = [sys.executable, "-X", "importtime", "-m", PACKAGE.name, command, *files]
    imports = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    assert "ray_fallback_provider.config.pools" in imports
    assert "ray_fallback_provider.sandbox" not in imports
