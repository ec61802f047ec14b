"""What the clouds probably sell, as far as the cluster file, the built-in catalogs and a scenario tell."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ray_fallback_provider.backends import cloud_named
from ray_fallback_provider.backends.base import BootstrapContext
from ray_fallback_provider.config.bootstrapped import OfferingGroup, Place
from ray_fallback_provider.config.checks.subject import NODE_TYPES
from ray_fallback_provider.config.errors import MALFORMED, ConfigError
from ray_fallback_provider.config.machines import MachineType
from ray_fallback_provider.config.pools import Pool
from ray_fallback_provider.config.spelling import closest

if TYPE_CHECKING:
    from ray_fallback_provider.simulation.scenario import Scenario

SPOT_SHARE = 0.4  # of the on-demand price
_UNPRICED = "Where a price is unknown, smaller counts as cheaper. State it in `provider.prices`."
_ILLUSTRATIVE = "Prices are illustrative, except those that `provider.prices` states."


def built_in(pool: Pool, node_config: Mapping[str, Any]) -> MachineType | None:
    return cloud_named(pool.site.cloud).machine(node_config)


@dataclass
class Estimate:
    """Bootstraps pools of any cloud with no call. Each cloud's `CloudDescription.estimate` fills in its part.

    Every zone is taken to sell every machine. The scenario's subnets, reservations and partitions stand for
    the account's own, and `warn` hears of each further assumption.
    """

    scenario: "Scenario | None"
    warn: Callable[[str], None]
    describe: Callable[[Pool, Mapping[str, Any]], MachineType | None] = built_in
    selected: Collection[tuple[str, str]] = ()  # the zones and regions that the work's selectors name

    def bootstrap_home(self, context: BootstrapContext) -> None:
        """There is no key, identity or network to prepare."""

    def bootstrap_pool(
        self, context: BootstrapContext, pool: Pool, node_types: Sequence[str]
    ) -> list[OfferingGroup]:
        cloud, groups = cloud_named(pool.site.cloud), []
        if problems := cloud.written_problems(context.config, pool, node_types):
            raise ConfigError(problems)
        for name in node_types:
            try:
                groups.append(cloud.estimate(self, context.config, pool, name))
            except ConfigError:
                raise
            except MALFORMED:
                message = "has a value of the wrong kind, here or in a pool's `node_config`"
                remedy = "`ray-fallback check --cloud` names it."
                raise ConfigError.at((*NODE_TYPES, name, "node_config"), message, remedy) from None
        return [group for group in groups if group.places]

    def machine_types(self, pool: Pool) -> Sequence[MachineType]:
        return cloud_named(pool.site.cloud).machines()

    def zone_of_subnet(self, subnet: str) -> str:
        """Empty for one that the scenario does not describe."""
        return next((s.zone for s in self.scenario.subnets if s.id == subnet), "") if self.scenario else ""

    def rented(
        self, config: Mapping[str, Any], pool: Pool, name: str, one_zone: bool, only_zones: Sequence[str] = ()
    ) -> OfferingGroup:
        """For a cloud with a catalog and markets. The node_config ties it to `only_zones`, if any."""
        cloud, spec = cloud_named(pool.site.cloud), config["available_node_types"][name]
        node_config = cloud.merged(spec["node_config"], pool.node_config)
        written = cloud.instance_type(name, node_config)
        machine = self.describe(pool, node_config) or self._as_stated(pool, name, spec, written)
        market = pool.market or cloud.stated_market(node_config) or "on-demand"
        zones = self._zones(pool, only_zones)
        if market not in cloud.markets(machine.name):
            places = []
        elif market == "reserved":
            places = self._reserved(
                pool.reservation_ids or cloud.stated_reservations(node_config), machine, pool
            )
        else:
            if machine.name not in {**pool.prices, **(config["provider"].get("prices") or {})}:
                self.warn(_UNPRICED if machine.price is None else _ILLUSTRATIVE)
            spot = machine.price * SPOT_SHARE if machine.price and market == "spot" else None
            places = [Place(zone=zone, price=spot) for zone in zones]
        is_head = name == config["head_node_type"]  # it measures its own memory
        return OfferingGroup(
            pool=pool.name,
            node_type=name,
            instance_type=machine.name,
            market=market,
            places=tuple(places),
            resources={key: n for key, n in machine.resources.items() if not (is_head and key == "memory")},
            node_config=node_config,
            on_demand_price=machine.price,
            quota_group=machine.quota_group,
            quota_units=machine.quota_units,
            one_zone=one_zone or bool(pool.placement_group),
        )

    def _as_stated(self, pool: Pool, name: str, spec: Mapping[str, Any], written: str | None) -> MachineType:
        if "CPU" in (spec.get("resources") or {}):
            self.warn(f"Node type {name} is not in the built-in catalog, so it has only its `resources`.")
            return MachineType(written or name, {})
        meant = closest(written, cloud_named(pool.site.cloud).machine_names(), 0.85)
        raise ConfigError.at(
            (*NODE_TYPES, name, "node_config"),
            f"the built-in catalog has no `{written}`" if written else "only the cloud can read its template",
            (f"Did you mean `{meant}`? If not, state" if meant else "State")
            + " what it has, as in `resources: {CPU: 96, GPU: 8}`.",
        )

    def _zones(self, pool: Pool, only: Sequence[str]) -> list[str]:
        if only or pool.zones:
            return [zone for zone in pool.zones or dict.fromkeys(only) if not only or zone in only]
        zones = cloud_named(pool.site.cloud).zones_of(pool.site.region)
        self.warn(f"The zones of {pool.site.region} are taken to be {', '.join(zones)}.")
        return zones

    def _reserved(self, ids: Sequence[str], machine: MachineType, pool: Pool) -> list[Place]:
        known = {each.id: each for each in self.scenario.reservations} if self.scenario else {}
        if unknown := ", ".join(each for each in ids if each not in known):
            self.warn(f"Left out of pool {pool.name}: {unknown}. Only the cloud knows what it holds.")
        return [
            Place(zone=held.zone, stock_id=held.id)
            for held in filter(None, map(known.get, ids))
            if held.instance_type == machine.name.lower() and held.zone in (pool.zones or [held.zone])
        ]
