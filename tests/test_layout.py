"""A rule of the layout that import-linter cannot hold, since it sees Ray as one module."""

import ast
from pathlib import Path

import ray_fallback_provider

PACKAGE = Path(ray_fallback_provider.__file__).parent


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (start + alias.name for alias in node.names)


def is_private_to_ray(name):
    return name.startswith("ray.autoscaler.v2") or (name.startswith("ray.") and "._" in name)


def test_only_ray_bridge_imports_rays_private_modules():
    users = {path for path in PACKAGE.rglob("*.py") if any(map(is_private_to_ray, imported(path)))}
    assert {path.relative_to(PACKAGE).parts[0] for path in users} == {"ray_bridge"}
