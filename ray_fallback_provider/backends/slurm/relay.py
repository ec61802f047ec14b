"""Runs in a short job step: hands one command to a node's agent, and carries its input and output.

Slurm ends whatever a step started when the step ends. So the agent, which lasts as long as the node,
is the one that starts the command. This file uses only the standard library and is run by its path.
"""

import fcntl
import json
import os
import select
import signal
import socket
import sys
import termios
import threading
import tty
from contextlib import suppress

# Not an argument: those are shown to every user of the host, and kept in Slurm's accounts.
REQUEST_VARIABLE = "RAY_FALLBACK_SLURM_REQUEST"
PID_VARIABLE = "RAY_FALLBACK_SLURM_AGENT"  # set in every command
UNREACHABLE = 255  # as ssh has it


def _write(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


def _copy(source: int, target: int, close: bool = False) -> None:
    with suppress(OSError):
        while data := os.read(source, 1 << 16):
            _write(target, data)
    if close:
        os.close(target)


def _copy_until_answered(agent: socket.socket, outputs: dict[int, int]) -> None:
    """Not until the outputs close: a daemon that the command left behind may hold them for ever."""
    last_reads = 64  # more than a pipe holds
    while outputs and last_reads:
        ready = select.select([agent.fileno(), *outputs], [], [])[0]
        if ready == [agent.fileno()]:
            return
        last_reads -= agent.fileno() in ready
        for fd in set(ready) & set(outputs):
            try:
                data = os.read(fd, 1 << 16)
            except OSError:  # how a terminal says that it has closed
                data = b""
            if data:
                _write(outputs[fd], data)
            else:
                del outputs[fd]


def run(path: str, request: dict) -> int:
    agent = socket.socket(socket.AF_UNIX)
    agent.connect(path)
    if request.get("terminal"):
        feed, inner = os.openpty()
        theirs, outputs = [inner] * 3, {feed: 1}

        def resize(*_: object) -> None:
            fcntl.ioctl(feed, termios.TIOCSWINSZ, fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8)))

        resize()
        signal.signal(signal.SIGWINCH, resize)
        tty.setraw(0, termios.TCSANOW)
    else:
        (stdin, feed), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
        theirs, outputs = [stdin, stdout, stderr], {out: 1, err: 2}
    socket.send_fds(agent, [b"\0"], theirs)
    agent.sendall(json.dumps(request).encode() + b"\n")
    for fd in set(theirs):
        os.close(fd)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda got, _: agent.send(bytes([got])))
    threading.Thread(target=_copy, args=(0, feed, feed not in outputs), daemon=True).start()
    _copy_until_answered(agent, outputs)
    status = agent.recv(1)
    return status[0] if status else UNREACHABLE


def forward(port: int, addresses: list[str]) -> int:
    """Join our input and output to a port of this host."""
    for address in addresses:
        with suppress(ConnectionRefusedError), socket.create_connection((address, port)) as peer:

            def send(peer: socket.socket = peer) -> None:
                _copy(0, peer.fileno())
                with suppress(OSError):
                    peer.shutdown(socket.SHUT_WR)

            threading.Thread(target=send, daemon=True).start()
            _copy(peer.fileno(), 1)
            return 0
    raise ConnectionRefusedError(f"nothing listens on port {port}")


def main() -> int:
    request = json.loads(os.environ[REQUEST_VARIABLE])
    try:
        if "port" in request:
            return forward(request["port"], request["addresses"])
        # rsync adds a host's name and the command for its far end, as it would for ssh.
        return run(sys.argv[1], {"command": " ".join(sys.argv[3:]), **request})
    except OSError as error:
        print(f"Cannot reach the node: {error}", file=sys.stderr)
        return UNREACHABLE


if __name__ == "__main__":
    sys.exit(main())
