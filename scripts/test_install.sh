#!/usr/bin/env bash
# Installs the last commit as a user would, from a wheel and from a git URL, and runs the demo with each.
set -euo pipefail

python=${PYTHON:-python3}
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

demo_from() {
    echo "== $1"
    "$python" -m venv --clear venv
    venv/bin/pip install --quiet --disable-pip-version-check "ray-fallback-provider[sandbox] @ $1"
    "$python" "$checkout/scripts/offline.py" venv/bin/ray-fallback demo
}

git clone --quiet "$checkout" source
"$python" -m venv venv
venv/bin/pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir wheels ./source
rm -rf source

demo_from "file://$(ls "$work"/wheels/*.whl)"
demo_from "git+file://localhost$checkout"  # an older pip needs the host
