"""Usage: offline.py COMMAND...

Runs COMMAND with a network and a process table of its own: it reaches nothing but itself, sees no other
Ray, and whatever it leaves running ends with it. Where the platform forbids that, it says so and runs
COMMAND as it is.
"""

import fcntl
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys

INSIDE = "--inside"
# Slurm resolves no host name while all addresses are in 127.0.0.0/8. This one is reserved for examples.
SPARE_ADDRESS = "192.0.2.1"

# From <linux/sockios.h> and <net/if.h>.
SET_FLAGS, SET_ADDRESS, IFF_UP = 0x8914, 0x8916, 0x1


def in_namespaces(command):
    # Without root, a user namespace grants the right to make the others.
    user = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    unshare = ["unshare", *user, "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    return [*unshare, sys.executable, os.path.abspath(__file__), INSIDE, *command]


def are_namespaces_allowed():
    if not shutil.which("unshare"):
        return False
    return subprocess.run(in_namespaces(["true"]), capture_output=True).returncode == 0


def configure(request, interface, value):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, request, struct.pack("16s24s", interface, value))


def serve_as_init(command):
    configure(SET_FLAGS, b"lo", struct.pack("H", IFF_UP))
    configure(SET_ADDRESS, b"lo:0", struct.pack("HH4s", socket.AF_INET, 0, socket.inet_aton(SPARE_ADDRESS)))
    child = os.posix_spawnp(command[0], command, os.environ, setsigdef=[signal.SIGPIPE, signal.SIGXFSZ])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal tells the command itself
    signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
    while True:
        pid, status = os.wait()  # orphans too, or dead daemons would stay in the process table
        if pid == child:
            return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def main(arguments):
    if not arguments:
        sys.exit(__doc__)
    if arguments[0] == INSIDE:
        sys.exit(serve_as_init(arguments[1:]))
    if are_namespaces_allowed():
        arguments = in_namespaces(arguments)
    else:
        print("offline.py: no namespaces here, so this runs on the machine's own network", file=sys.stderr)
    os.execvp(arguments[0], arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
