from contextlib import contextmanager
from functools import cached_property

from ray_fallback_provider.clock import FakeClock
from ray_fallback_provider.sandbox.clouds import local_clouds
from tests.backends.ec2.support import Prepared, cluster_file
from tests.backends.rigs import LedgerRig


class Ec2Rig(LedgerRig):
    @cached_property
    def prepared(self):
        pools = [{"name": market, "market": market} for market in ("on-demand", "spot")]
        return Prepared(cluster_file(pools=pools), self.ledger.clock)

    def backend(self, cluster):
        return self.prepared.new_backend(cluster=cluster)

    def offering(self, cluster, market="on-demand"):
        return self.prepared.offering(pool=market)


@contextmanager
def rig(folder):
    with local_clouds(clock=FakeClock(), clouds=["aws"]) as ledger:
        yield Ec2Rig(ledger)
