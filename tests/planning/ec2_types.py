"""Writes the table of EC2 types that ships in the wheel, from the local EC2's, which needs moto."""

import json
from collections import defaultdict
from pathlib import Path

from ray_fallback_provider.backends.ec2.catalog import resources_of
from ray_fallback_provider.sandbox import offline
from ray_fallback_provider.sandbox.ec2.catalog import instance_types, price_of


def current():
    table = {}
    for name, facts in sorted(instance_types().items()):
        resources = resources_of({key: value for key, value in facts.items() if value}, is_head=True)
        table[name] = [resources.pop("CPU"), facts["MemoryInfo"]["SizeInMiB"], price_of(name), resources]
    return table


if __name__ == "__main__":
    families = defaultdict(dict)
    for name, facts in current().items():
        family, size = name.split(".", 1)
        families[family][size] = facts
    lines = (f'"{name}":{json.dumps(sizes, separators=(",", ":"))}' for name, sizes in families.items())
    Path(offline.__file__).with_name("ec2_types.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
