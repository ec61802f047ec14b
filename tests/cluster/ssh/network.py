"""A network with no way out: one namespace holds a bridge, and each host gets a cable to it."""

import ctypes
import os
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from ray_fallback_provider.sandbox.forwarding import _pump

GATEWAY = "192.0.2.1"
_CLONE_NEWNET = 0x40000000


def start_held(command, **options):
    """A process that prints a line when it is ready, and ends when its input does: at the latest, with us."""
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options)
    assert process.stdout.readline(), f"{command[:8]} gave {process.wait()}"
    return process


def inside(pid):
    """What to put before a command, to run it in the network of this process."""
    return ["nsenter", f"--net=/proc/{pid}/ns/net"]


def _ip(pid, *lines):
    subprocess.run([*inside(pid), "ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)


class Network(ExitStack):
    def __enter__(self):
        self.pid = self.enter_context(start_held(["unshare", "--net", "sh", "-c", "echo; exec cat"])).pid
        _ip(
            self.pid,
            *("link set lo up", "link add lan type bridge"),
            # Left to itself, a bridge changes its hardware address as cables come and go.
            *("link set lan address 02:00:00:00:00:01 up", f"address add {GATEWAY}/24 dev lan"),
        )
        return self

    def plug(self, pid, address):
        cable = f"to{pid}"
        _ip(
            self.pid,
            f"link add {cable} type veth peer name eth0 netns {pid}",
            f"link set {cable} master lan up",
        )
        _ip(pid, "link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up")

    def expose(self, port):
        """Let the hosts reach a port of our own loopback. Gives the port that it has on the gateway."""

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as ours:
                    threading.Thread(target=_pump, args=(self.request, ours), daemon=True).start()
                    _pump(ours, self.request)

        def listen():
            with open(f"/proc/{self.pid}/ns/net") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                    raise OSError(os.strerror(ctypes.get_errno()))
            return socketserver.ThreadingTCPServer((GATEWAY, 0), Handler)

        # Only that thread changes its network, and a socket stays in the one where it was made.
        with ThreadPoolExecutor(1) as thread:
            server = self.enter_context(thread.submit(listen).result())
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self.callback(server.shutdown)
        return server.server_address[1]
