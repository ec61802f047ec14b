"""Fails any test that connects to, or looks up, an address that is not this machine's own."""

import ipaddress
import os
import socket
import sys

# Loopback, and the documentation range that our own network namespaces use.
ALLOWED = [
    ipaddress.ip_network(n) for n in ("127.0.0.0/8", "::1/128", "0.0.0.0/32", "::/128", "192.0.2.0/24")
]

LOG_VARIABLE = "NETWORK_GUARD_LOG"  # a file, since a violation may happen in a child process


class NetworkViolation(OSError):
    pass


def is_local(host):
    host = host.decode() if isinstance(host, bytes) else host
    if host in (None, "", "localhost", socket.gethostname()):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return any(address in network for network in ALLOWED)


def audit(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if not is_local(host):
        # Recorded as well as raised, because the caller may swallow the error.
        if log := os.environ.get(LOG_VARIABLE):
            with open(log, "a") as file:
                print(f"{host} (from {' '.join(sys.orig_argv)[:200]!r})", file=file)
        raise NetworkViolation(f"tests may reach only loopback, not {host}")


def install():
    sys.addaudithook(audit)
