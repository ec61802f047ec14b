import random
import shlex
import string

import pytest

from ray_fallback_provider.backends.gce import labels, names
from ray_fallback_provider.sandbox.gce import rules

PIECES = [*string.printable, "x--", "_-", "_2e", "é", "漢", "🙂", "-0", "ray-fallback-site-"]


def text(chance, longest):
    return "".join(chance.choices(chance.choice([PIECES, "ab_-0"]), k=chance.randrange(longest)))


def test_any_tags_become_labels_that_gce_takes_and_come_back_whole():
    chance = random.Random(5)
    for _ in range(500):
        tags = {text(chance, 70): text(chance, 120) for _ in range(3)}
        encoded = labels.encode(tags)
        rules.check_labels(encoded)
        assert labels.decode(encoded) == tags


def test_overwriting_equals_writing_afresh():
    chance = random.Random(6)
    for _ in range(200):
        old = {text(chance, 70): text(chance, 120) for _ in range(3)}
        new = {next(iter(old)): text(chance, 120)}
        assert labels.with_tags(labels.encode(old), new) == labels.encode(old | new)


def test_the_stored_format_is_fixed():
    stock = {"ray-cluster-name": "gpu-docker", "ray-user-node-type": "ray_head_gpu", "empty": ""}
    assert labels.encode(stock) == stock
    assert labels.encode({"ray-user-node-type": "ray.Worker"}) == {"ray-user-node-type": "x--ray_2e_57orker"}


@pytest.mark.parametrize("value", ["x--_zz", "x--_ff", "x--_"])
def test_a_label_that_only_looks_like_ours_is_left_alone(value):
    assert labels.decode({"team": value}) == {"team": value}


@pytest.mark.parametrize("cluster", ["a", "My Cluster; $(x)", "x" * 200, "-", "漢"])
@pytest.mark.parametrize("project", ["ml", "example.com:ml"])
def test_names_are_valid_and_ids_are_safe_in_a_shell(cluster, project):
    name = names.vm_names(cluster, False, "token", 5000)[-1]
    rules.check_name(name)
    rules.check_name(names.policy_name(cluster, "A.b", "us-west1-a"))
    vm = names.Vm(project, "us-west1-a", name)
    assert shlex.quote(vm.id) == vm.id
    assert names.Vm.parse(vm.id) == vm
