"""Ray's own updater and runners set up a node, with real shells, rsync and pip.

`ssh` is replaced by a local shell with the node's HOME, the index by a folder of empty packages, and
`docker` by a script that keeps a container's mounts and HOME apart from the host's. No engine runs.
"""

import getpass
import os
import shutil
import subprocess
import sys
import uuid
import zipfile
from importlib import metadata

import click
import pytest
from packaging.requirements import Requirement
from ray.autoscaler._private.updater import NodeUpdater
from ray.autoscaler._private.util import hash_runtime_conf, prepare_config
from ray.autoscaler.node_provider import NodeProvider
from ray.autoscaler.sdk import get_docker_host_mount_location

from ray_fallback_provider.backends import secrets
from ray_fallback_provider.ray_bridge import credentials, shipping
from ray_fallback_provider.ray_bridge.defaults import fill_defaults
from tests.ray_bridge.images import cluster_config, make_python, make_wheel

LAUNCHERS_RAY = metadata.version("ray")
OTHER_RAY, UNSUPPORTED_RAY = "2.56.99", "3.0.0"

DOCKER = """#!{python}
import os, pathlib, sys
verb, *words = sys.argv[1:]
home = pathlib.Path({home!r})
if verb == "inspect":
    print('["HOME=%s"]' % home if "Config.Env" in str(words) else str((home / "running").exists()))
elif verb == "run":
    (home / "running").touch()
    for flag, mount in zip(words, words[1:]):
        if flag == "-v":
            source, target = map(pathlib.Path, mount.split(":"))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.symlink_to(source)
elif verb == "exec":
    command = words[words.index("box") + 1 :]
    os.execvpe(command[0], command, dict(HOME=str(home), PATH="/usr/bin:/bin"))
"""


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    for version in (LAUNCHERS_RAY, OTHER_RAY, UNSUPPORTED_RAY):
        make_wheel(folder, "ray", version, script=True)
    names = {Requirement(line).name for line in metadata.requires(shipping.DISTRIBUTION)}
    for name in names - {"ray"}:  # also one with our name and a higher version, which must never be taken
        make_wheel(folder, name, "999")
    return folder


class Machine(NodeProvider):
    """One node: its own provider, and the process runner that Ray's SSH runner calls."""

    def __init__(self, home, index):
        super().__init__({}, "test")
        self.home, self.tags = home, {}
        self.bin = make_python(home / "python", lambda name: name in ("pip", "packaging"))
        (home / ".bashrc").write_text(
            f"export PATH={home}/tools:{self.bin}:/usr/bin:/bin\n"
            f"export PIP_CONFIG_FILE=/dev/null PIP_NO_INDEX=1 PIP_FIND_LINKS={index} PIP_NO_COMPILE=0\n"
        )

    def check_output(self, words, **_):
        if words[0] == "rsync":
            words = ["rsync", *words[3:-1], words[-1].partition(":")[2].removeprefix("~/")]
        else:
            host = next(i for i, word in enumerate(words) if word.endswith("@127.0.0.1"))
            words = ["bash", "-c", " ".join(words[host + 1 :])]
        environ = {"HOME": str(self.home), "PATH": "/usr/bin:/bin"}
        result = subprocess.run(
            words,
            env=environ,
            cwd=self.home,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            start_new_session=True,
        )
        print(result.stderr.decode())
        result.check_returncode()
        return result.stdout

    check_call = check_output

    def shell(self, command):
        return self.check_output(["ssh", "@127.0.0.1", f". ~/.bashrc; {command}"]).decode().strip()

    def packages(self):
        (folder,) = self.bin.parent.glob("lib/*/site-packages")
        return {found.name: found.version for found in metadata.distributions(path=[str(folder)])}

    def get_command_runner(self, *args, **kwargs):
        runner = super().get_command_runner(*args, **kwargs)
        credentials.send_with(runner, self.provider_config)
        return runner

    def set_up(self, kind, **keys):
        config = fill_defaults(prepare_config(cluster_config(**keys)))
        secrets.set_aside(config["provider"])
        self.provider_config = config["provider"]
        shipping.stage(config["provider"], config["cluster_name"])
        NodeUpdater(
            node_id="i-1",
            provider_config=config["provider"],
            provider=self,
            auth_config={"ssh_user": getpass.getuser()},
            cluster_name=config["cluster_name"],
            file_mounts=config["file_mounts"],
            initialization_commands=[],
            setup_commands=config[f"{kind}_setup_commands"],
            ray_start_commands=[],
            runtime_hash=uuid.uuid4().hex,
            file_mounts_contents_hash=None,
            is_head_node=kind == "head",
            process_runner=self,
            docker_config=config["docker"],
            rsync_options={"rsync_exclude": ["*.whl", "*.sh"]},
        ).do_update()

    def is_terminated(self, node_id):
        return False

    def external_ip(self, node_id):
        return "127.0.0.1"

    def node_tags(self, node_id):
        return self.tags

    def set_node_tags(self, node_id, tags):
        self.tags |= tags


@pytest.fixture
def machine(tmp_path, index):
    return Machine(tmp_path / "node", index)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """The launcher's copy of the package, which a test may edit."""
    package = shutil.copytree(shipping.PACKAGE, tmp_path / "checkout" / shipping.PACKAGE.name)
    monkeypatch.setattr(shipping, "PACKAGE", package)
    shipping._shipment.cache_clear()
    yield package
    shipping._shipment.cache_clear()


def test_the_wheel_has_the_data_files_and_no_litter(checkout, tmp_path):
    clean = shipping.build_wheel()
    for name in (".env", "provider.py~", "__pycache__/x.pyc"):
        (checkout / name).parent.mkdir(exist_ok=True)
        (checkout / name).touch()
    os.utime(checkout / "clock.py", (0, 0))
    assert shipping.build_wheel() == clean
    (tmp_path / "wheel").write_bytes(clean)
    assert "ray_fallback_provider/ray_bridge/install.sh" in zipfile.ZipFile(tmp_path / "wheel").namelist()


def test_a_changed_package_changes_rays_hash_though_the_config_is_the_same(checkout):
    config = fill_defaults(prepare_config(cluster_config()))

    def ray_up():
        shipping._shipment.cache_clear()
        shipping.stage(config["provider"], "test")
        return hash_runtime_conf(config["file_mounts"], None, config, generate_file_mounts_contents_hash=True)

    first = ray_up()
    assert ray_up() == first
    (checkout / "clock.py").write_text("changed = True\n")
    second = ray_up()
    assert second != first

    (checkout / shipping.SHIPPED).touch()  # a head passes on the launcher's files, not its own
    (checkout / "clock.py").write_text("")
    assert ray_up() == second


def test_a_clusters_name_stays_out_of_the_shell():
    assert shipping.folder_of("../$(a b)") == "~/.ray-fallback-setup/_____a_b_"


@pytest.mark.slow
def test_a_bare_head_gets_the_launchers_ray_and_this_very_package_and_then_its_changes(machine, checkout):
    (checkout / "removed.py").touch()
    machine.set_up("head")
    packages = machine.packages()
    assert packages["ray"] == LAUNCHERS_RAY
    assert packages[shipping.DISTRIBUTION] == metadata.version(shipping.DISTRIBUTION)
    assert "pydantic" in packages and not {"google-cloud-compute", "moto", "pytest"} & packages.keys()
    assert machine.shell("command -v ray-fallback") == str(machine.bin / "ray-fallback")

    (checkout / "removed.py").rename(checkout / "added.py")
    shipping._shipment.cache_clear()
    google = {"name": "google", "cloud": "gcp", "project_id": "ml", "region": "europe-west4"}
    machine.set_up("head", provider={"pools": [google]})
    files = machine.shell("ls python/lib/*/site-packages/ray_fallback_provider").split()
    assert "added.py" in files and "removed.py" not in files
    assert "google-cloud-compute" in machine.packages()


@pytest.mark.slow
def test_a_worker_gets_the_launchers_ray_in_place_of_its_images_and_nothing_else(machine):
    machine.shell(f"python -m pip install ray=={OTHER_RAY}")
    machine.set_up("worker")
    assert machine.shell("ray") == LAUNCHERS_RAY
    assert not {shipping.DISTRIBUTION, "pydantic"} & machine.packages().keys()


@pytest.mark.extra
@pytest.mark.slow
def test_a_python_without_pip_gets_a_virtual_environment_that_later_commands_find(machine):
    machine.shell("rm -r python/lib/*/site-packages/pip")
    machine.set_up("worker", worker_setup_commands=["command -v ray python > found"])
    assert machine.shell("cat found").split() == [
        f"{machine.home}/.ray-fallback-venv/bin/{name}" for name in ("ray", "python")
    ]


@pytest.mark.slow
def test_a_ray_that_this_package_cannot_run_on_stops_the_launch_with_the_remedy(machine, capsys):
    with pytest.raises(click.ClickException, match="command failed"):
        machine.set_up("head", setup_commands=[f"python -m pip install ray=={UNSUPPORTED_RAY}"])
    assert f"the head has Ray {UNSUPPORTED_RAY}, and this package needs" in capsys.readouterr().out
    assert machine.packages()["ray"] == UNSUPPORTED_RAY
    assert shipping.DISTRIBUTION not in machine.packages()


@pytest.mark.slow
def test_in_docker_the_package_goes_into_the_container_beside_the_images_ray(machine, tmp_path, index):
    container = Machine(tmp_path / "container", index)
    container.shell(f"python -m pip install ray=={OTHER_RAY}")
    docker = machine.home / "tools" / "docker"
    docker.parent.mkdir()
    docker.write_text(DOCKER.format(python=f"{sys.executable} -IS", home=str(container.home)))
    docker.chmod(0o755)
    name = f"test-{uuid.uuid4().hex}"
    try:
        box, stated = {"image": "ray", "container_name": "box"}, {"aws_secret_access_key": "hunter2"}
        machine.set_up("head", cluster_name=name, docker=box, provider={"aws_credentials": stated})
    finally:
        shutil.rmtree(get_docker_host_mount_location(name), ignore_errors=True)
    assert container.packages()["ray"] == OTHER_RAY
    assert shipping.DISTRIBUTION in container.packages()
    assert not {"ray", shipping.DISTRIBUTION} & machine.packages().keys()
    [path] = secrets.files_of(machine.provider_config)
    assert container.shell(f"stat -c %a {secrets.FOLDER} {path}; cat {path}").split() == [
        "700",
        "600",
        "hunter2",
    ]
