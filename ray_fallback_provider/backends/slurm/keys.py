"""Slurm needs no SSH key, but the cloud pools that follow it do, and the head's site provides it."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from ray_fallback_provider.config.errors import ConfigError

KEY_FILE = "~/.ssh/ray-fallback-slurm"


def ensure_ssh_key(config: dict[str, Any]) -> None:
    auth, provider = config.setdefault("auth", {}), config["provider"]
    if "ssh_private_key" in auth:
        return
    holders = [*config["available_node_types"].values(), provider, *(provider.get("pools") or ())]
    if any("KeyName" in (holder.get("node_config") or {}) for holder in holders):
        raise ConfigError.at(
            ("auth", "ssh_private_key"),
            "a `KeyName` is set, but not the key that opens it",
            "Name its private key here, or remove `KeyName` to have a key made.",
        )
    path = Path(KEY_FILE).expanduser()
    if not path.exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        key = Ed25519PrivateKey.generate().private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft, suppress(FileExistsError):
            draft.write(key)
            os.link(draft.name, path)  # of two launchers at once, one wins
    auth["ssh_private_key"] = str(path)
