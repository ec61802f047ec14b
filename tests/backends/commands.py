"""Ray's own `up` and `down`, in this process and on the running stand-ins. No node runs anything."""

import gc
import json
import os
from pathlib import Path

import yaml
from ray.autoscaler._private import commands, providers

# Keeps a copy of what is sent, under the path that the head would give it.
RSYNC = """#!/bin/sh
for word; do source=$target; target=$word; done
target="{head}/${{target#*:~/}}"
mkdir -p "$(dirname "$target")" && cp -pRT "$source" "$target"
"""


class Commands:
    def __init__(self, folder, monkeypatch):
        self.file, self.head = folder / "cluster.yaml", folder / "head"
        self._tools = folder / "tools"
        self._tools.mkdir()
        for name, script in (("ssh", "#!/bin/sh\n"), ("rsync", RSYNC.format(head=self.head))):
            (self._tools / name).write_text(script)
            (self._tools / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(self._tools), prepend=os.pathsep)
        monkeypatch.setenv("RAY_UP_enable_autoscaler_v2", "1")
        monkeypatch.setattr(commands, "POLL_INTERVAL", 0)

    def up(self, config=None, no_restart=False):
        self._run(config, commands.create_or_update_cluster, None, None, no_restart, False, True)

    def down(self, config=None):
        self._run(config, commands.teardown_cluster, True, False, None, False)

    def heads_config(self):
        return json.loads(Path(self.head, "ray_bootstrap_config.yaml").read_text())

    def _run(self, config, command, *arguments):
        if config is not None:
            self.file.write_text(yaml.safe_dump(config))
        providers._clear_provider_cache()
        try:
            command(str(self.file), *arguments)
        finally:
            providers._clear_provider_cache()
            gc.collect()  # Ray leaves a temporary file open, in a folder that goes with the stand-ins
