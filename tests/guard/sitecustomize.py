"""On PYTHONPATH while tests run, so that the network guard holds in the Python processes that they start."""

import importlib.util
import os

_path = os.path.join(os.path.dirname(os.path.dirname(__file__)), "network_guard.py")
_spec = importlib.util.spec_from_file_location("network_guard", _path)
network_guard = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(network_guard)
network_guard.install()
