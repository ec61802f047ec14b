# Runs on a cloud node, inside its container if it has one. shipping.py puts the launcher's facts above this.
#
#   install ray           Ray, at exactly the launcher's version
#   install worker        the same, unless the node has a Ray already
#   install head [--gcp]  as for a worker, then this package and what it needs
set -eu

what=$1
gcp=false
wanted_python=${RAY_FALLBACK_PYTHON:-}
for option; do
    case $option in
        --gcp) gcp=true ;;
        --python-of-launcher) wanted_python=${wanted_python:-$LAUNCHER_PYTHON} ;;
    esac
done
here=$(cd "$(dirname "$0")" && pwd)
venv=$HOME/.ray-fallback-venv

fail() {
    echo "ray-fallback: $*" >&2
    exit 1
}

ray_version() {
    "$1" -c 'from importlib.metadata import version; print(version("ray"))' 2>/dev/null
}

# The Python behind the `ray` command, which is the one that will load this package.
python_of_ray() {
    ray=$(command -v ray) || return 1
    for candidate in "$(sed -n '1s|^#! *\(/[^ ]*python[^ ]*\).*|\1|p' "$ray")" "${ray%/*}/python" python python3; do
        if [ -n "$candidate" ] && ray_version "$candidate" >/dev/null; then
            command -v "$candidate"
            return
        fi
    done
    return 1
}

first_usable() {
    for candidate; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
            command -v "$candidate"
            return
        fi
    done
    return 1
}

choose_python() {
    if [ -n "$wanted_python" ]; then
        first_usable "$wanted_python" ||
            fail "this node needs $wanted_python. Install it in setup_commands, or use an image that has it."
        return
    fi
    # Where the images that Ray's own providers default to keep theirs.
    set -- "$HOME/anaconda3/envs/tensorflow2_p310/bin/python" /opt/conda/bin/python
    if [ "$what" = ray ]; then set -- "$@" python python3; else set -- python python3 "$@"; fi
    first_usable "$@" python3.13 python3.12 python3.11 python3.10 ||
        fail "this node has no Python 3.10 or later. Install one in setup_commands, or use a newer image."
}

belongs_to_system() {
    "$python" -c 'import os, sys, sysconfig
marked = os.path.exists(os.path.join(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED"))
sys.exit(not (marked and sys.prefix == sys.base_prefix))'
}

has_pip() {
    "$python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("pip"))'
}

use_venv() {
    make_venv() { "$python" -m venv --system-site-packages "$venv"; }
    # Debian and Ubuntu package this part of Python apart.
    make_venv || { sudo -n apt-get update && sudo -n apt-get install -y python3-venv && make_venv; } ||
        fail "could not make a virtual environment with $python. Install Ray in setup_commands."
    python=$venv/bin/python
}

pip_install() {
    # The system's Python gets this far only when the user has put Ray into it.
    if has_pip || { ! command -v uv >/dev/null && "$python" -m ensurepip >/dev/null; }; then
        PIP_BREAK_SYSTEM_PACKAGES=1 "$python" -m pip install --quiet --disable-pip-version-check "$@"
    elif command -v uv >/dev/null; then
        UV_BREAK_SYSTEM_PACKAGES=1 uv pip install --quiet --python "$python" "$@"
    else
        fail "$python has neither pip nor uv. Install one of them in setup_commands."
    fi
}

# Each later command gets a new shell, which reads ~/.bashrc.
put_on_path() {
    [ "$(command -v "${1##*/}")" != "$1" ] || return 0
    line="export PATH=\"${1%/*}:\$PATH\""
    grep -qxF "$line" "$HOME/.bashrc" 2>/dev/null || printf '\n%s\n' "$line" >>"$HOME/.bashrc"
    PATH=${1%/*}:$PATH
}

install_ray() {
    echo "ray-fallback: installing Ray $RAY_VERSION with $python"
    pip_install "ray[default]==$RAY_VERSION" || fail "could not install Ray $RAY_VERSION; pip says why above."
    put_on_path "$python"
    put_on_path "$("$python" -c 'import os; from importlib.metadata import files
print(next(os.path.abspath(f.locate()) for f in files("ray") if f.parts[-2:] == ("bin", "ray")))')"
}

if ! python=$(python_of_ray) || { [ "$what" = ray ] && ! first_usable "$python" >/dev/null; }; then
    python=$(choose_python)
    if belongs_to_system || ! has_pip; then use_venv; fi
    install_ray
elif [ "$what" = ray ] && [ "$(ray_version "$python")" != "$RAY_VERSION" ]; then
    install_ray
fi
[ "$what" = head ] || exit 0

found=$(ray_version "$python")
first_usable "$python" >/dev/null || fail "Ray runs in $python, and this package needs Python 3.10 or later."
"$python" -c 'import sys; from packaging.specifiers import SpecifierSet
sys.exit(not SpecifierSet(sys.argv[1]).contains(sys.argv[2], prereleases=True))' "$RAY_RANGE" "$found" ||
    fail "the head has Ray $found, and this package needs $RAY_RANGE." \
        "Change the image or setup_commands, for instance to ray[default]==$RAY_VERSION."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# Ray is held at the version that the workers will have too.
printf '%s\n' "ray[default]==$found" "$REQUIREMENTS" >"$work/requirements.txt"
if $gcp; then printf '%s\n' "$GCP_REQUIREMENTS" >>"$work/requirements.txt"; fi
cp "$here/provider-wheel" "$work/$WHEEL_NAME"
echo "ray-fallback: installing $WHEEL_NAME with $python"
pip_install -r "$work/requirements.txt" || fail "could not install this package's dependencies; pip says why above."
# Forced, because a changed package may have kept its version.
pip_install --no-index --no-deps --force-reinstall "$work/$WHEEL_NAME"
