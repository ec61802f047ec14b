import os

import pytest

from tests import network_guard

network_guard.install()


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """No test reads the developer's credentials, or writes keys into their home."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "GOOGLE_", "CLOUDSDK_", "RAY_ADDRESS")):
                patch.delenv(name)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_GCE_CHECK", "true")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        yield


@pytest.fixture(autouse=True)
def stays_on_loopback():
    yield
    reached, network_guard.violations[:] = list(network_guard.violations), []
    assert not reached, f"the test tried to reach {reached}"
