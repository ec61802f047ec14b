"""The guard is shown the events that a connection raises, so that no connection is ever tried."""

import subprocess
import sys

import pytest

from tests.network_guard import NetworkViolation, is_local

ELSEWHERE = "guard-test.invalid"


@pytest.mark.parametrize("host", ["localhost", "127.0.3.7", "::1", "::ffff:127.0.0.1", b"127.0.0.1", None])
def test_loopback_is_allowed(host):
    assert is_local(host)


def test_another_host_is_refused_and_noted(violations):
    with pytest.raises(NetworkViolation):
        sys.audit("socket.connect", None, (ELSEWHERE, 80))
    assert ELSEWHERE in violations.read_text()
    violations.write_text("")


def test_the_guard_holds_in_a_child_process(violations):
    code = f"import sys; sys.audit('socket.getaddrinfo', {ELSEWHERE!r}, 80)"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "NetworkViolation" in child.stderr
    assert ELSEWHERE in violations.read_text()
    violations.write_text("")
