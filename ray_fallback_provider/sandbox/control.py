"""Lets a process inside a sandbox look at the clouds and change them: one JSON line each way."""

import json
import os
import socket
import socketserver
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ray_fallback_provider.backends.slurm.settings import Slurm
from ray_fallback_provider.config import tags
from ray_fallback_provider.sandbox.guardian import FOLDER_VARIABLE
from ray_fallback_provider.sandbox.machines import Machines
from ray_fallback_provider.simulation.ledger import Ledger, Machine
from ray_fallback_provider.simulation.scenario import Scenario

_SOCKET = "control"  # in the sandbox's folder, which only its owner can enter


class ControlError(Exception):
    """The sandbox cannot do what it was asked; the message says why."""


def ask(action: str, **arguments: Any) -> Any:
    """Call a method of `Controls` in the sandbox that this process runs in."""
    folder = os.environ.get(FOLDER_VARIABLE)
    if not folder:
        raise ControlError("this works only inside `ray-fallback sandbox run`")
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(os.path.join(folder, _SOCKET))
            connection.sendall(json.dumps([action, arguments]).encode() + b"\n")
            with connection.makefile() as replies:
                reply = json.loads(replies.readline())
    except (OSError, ValueError) as error:
        raise ControlError(f"the sandbox in {folder} does not answer: {error}") from None
    if "error" in reply:
        raise ControlError(reply["error"])
    return reply["result"]


@dataclass
class Controls:
    """What other processes may ask of a running sandbox, through `ask`."""

    ledger: Ledger
    machines: Machines
    node_environment: Mapping[str, str]
    slurm: Any = None  # its stand-in

    def instances(self) -> list[dict[str, Any]]:
        with self.ledger.lock:
            return [_row(machine) for machine in self.ledger.machines.values() if machine.state != "gone"]

    def interrupt(self, instance_id: str, seconds: float) -> None:
        with self.ledger.lock:
            self.ledger.interrupt(self._live(instance_id), seconds)
            self.ledger.tick()

    def shut_down(self, instance_id: str) -> None:
        with self.ledger.lock:
            machine = self._live(instance_id)
            stops = machine.stops_on_shutdown and machine.where.market != "spot"
            self.ledger.set_state(machine, "stopped" if stops else "gone")

    def change(self, scenario: Mapping[str, Any]) -> None:
        new, old = Scenario.model_validate(scenario), self.ledger.scenario
        if new.kubernetes not in (None, old.kubernetes):
            raise ControlError("kubernetes: a running sandbox cannot change this section")
        if new.slurm:
            if not old.slurm or _fixed_part(new.slurm) != _fixed_part(old.slurm):
                raise ControlError(
                    "slurm: a running sandbox can change only its partitions' `busy` and `state`"
                )
            for name, partition in new.slurm.partitions.items():
                if partition.busy != old.slurm.partitions[name].busy:
                    self.slurm.set_state(name, "up")  # or it would take no job to keep it busy
                    self.slurm.set_busy(name, partition.busy)
                self.slurm.set_state(name, partition.state)
        self.ledger.restart(
            new.model_copy(update={"slurm": new.slurm or old.slurm, "kubernetes": old.kubernetes})
        )

    def reach(self, instance_id: str) -> dict[str, Any]:
        """What a command needs to run on this machine."""
        return {"folder": str(self.machines.reach(instance_id).folder), "environment": self.node_environment}

    def cards(self, instance_id: str) -> int:
        """The GPUs that the cloud put into this machine, whatever its node type declares."""
        return self._live(instance_id).size.gpus

    def _live(self, instance_id: str) -> Machine:
        live = {machine.id: machine for machine in self.ledger.live()}
        if instance_id not in live:
            running = ", ".join(live) or "none"
            raise ControlError(f"no instance {instance_id} is running. These are: {running}")
        return live[instance_id]


@contextmanager
def serving(folder: Path, controls: Controls) -> Iterator[None]:
    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            action, arguments = json.loads(self.rfile.readline())
            try:
                reply = {"result": getattr(controls, action)(**arguments)}
            except (ControlError, OSError, RuntimeError) as error:
                reply = {"error": str(error)}
            with suppress(ConnectionError):  # the caller may have ended with the machine that it shut down
                self.wfile.write(json.dumps(reply).encode() + b"\n")

    with socketserver.ThreadingUnixStreamServer(str(folder / _SOCKET), Handler, False) as server:
        server.daemon_threads, server.request_queue_size = True, 128  # Ray installs many nodes at once
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def _row(machine: Machine) -> dict[str, Any]:
    return {
        "id": machine.id,
        "state": machine.state,
        "cluster": machine.tags.get(tags.CLUSTER),
        "kind": machine.tags.get(tags.KIND),
        "node_type": machine.tags.get(tags.NODE_TYPE),
        **asdict(machine.where),
        "ip": machine.ip,
    }


def _fixed_part(slurm: Slurm) -> dict[str, Any]:
    return {name: spec.model_dump(exclude={"busy", "state"}) for name, spec in slurm.partitions.items()}
