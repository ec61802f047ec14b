"""The `sitecustomize` of the hosts' Python."""

import importlib.util
import sys

import network_guard

network_guard.install()


class AskTheGateway:
    """Ray learns a host's address by asking for the route to a public one. Here there is only the gateway."""

    def find_spec(self, name, path=None, target=None):
        if name != "ray._private.services":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def exec_module(module):
            load(module)
            stock = module.node_ip_address_from_perspective
            module.node_ip_address_from_perspective = lambda address=None: stock(address or "192.0.2.1:53")

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, AskTheGateway())
