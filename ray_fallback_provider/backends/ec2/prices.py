"""Prices for Linux, in USD an hour. They only break ties, so we do without them before we wait for them."""

import json
import threading
import time
from collections.abc import Callable, Iterable
from datetime import datetime, timezone
from functools import partial

from ray_fallback_provider.backends.ec2.api import Api
from ray_fallback_provider.backends.errors import CloudError

PATIENCE_SECONDS = 4.0
_PRICE_LIST_REGION = "us-east-1"  # it answers for every region
_PLAIN_LINUX = {
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
}


class Prices:
    def __init__(self, api: Api) -> None:
        self._api = api
        self.on_demand: dict[str, float] = {}
        self.spot: dict[tuple[str, str], float] = {}  # by instance type and zone
        self._asked: set[tuple[str, str]] = set()
        self._given_up: set[str] = set()

    def load(self, on_demand: Iterable[str], spot: Iterable[str], warn: Callable[[str], None]) -> None:
        """Ask for all at once. A source that fails or is slow is not asked again."""
        outcomes: dict[tuple[str, str], str | None] = {}
        threads = []
        if on_demand := set(on_demand):
            self._api.client("pricing", _PRICE_LIST_REGION)  # our own work is no part of the wait
        for action, fetch, names in (
            ("pricing:GetProducts", self._fetch_on_demand, on_demand),
            ("ec2:DescribeSpotPriceHistory", self._fetch_spot, spot),
        ):
            for name in sorted(set(names)):
                if action not in self._given_up and (action, name) not in self._asked:
                    self._asked.add((action, name))
                    outcomes[action, name] = "no answer in time"
                    job = partial(_attempt, partial(fetch, name), outcomes, (action, name))
                    threads.append(threading.Thread(target=job, name="ray-fallback-price", daemon=True))
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + PATIENCE_SECONDS  # threads wait in real time, whatever the clock
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        for (action, _), failure in list(outcomes.items()):
            if failure and action not in self._given_up:
                self._given_up.add(action)
                warn(
                    f"Some prices in {self._api.region} are unknown ({action}: {failure}), so smaller "
                    "instances count as cheaper. Allow that action, or state them in `provider.prices`."
                )

    def _fetch_on_demand(self, instance_type: str) -> None:
        terms = {**_PLAIN_LINUX, "regionCode": self._api.region, "instanceType": instance_type}
        reply = self._api.call(
            "get_products",
            self._api.client("pricing", _PRICE_LIST_REGION),
            ServiceCode="AmazonEC2",
            Filters=[
                {"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in terms.items()
            ],
        )
        prices = [
            float(dimension["pricePerUnit"].get("USD", 0))
            for product in reply["PriceList"]
            for term in json.loads(product)["terms"].get("OnDemand", {}).values()
            for dimension in term["priceDimensions"].values()
        ]
        if max(prices, default=0) > 0:
            self.on_demand[instance_type] = max(prices)

    def _fetch_spot(self, instance_type: str) -> None:
        history = self._api.pages(
            "describe_spot_price_history",
            "SpotPriceHistory",
            False,
            InstanceTypes=[instance_type],
            ProductDescriptions=["Linux/UNIX"],
            StartTime=datetime.fromtimestamp(self._api.clock.now(), timezone.utc),  # gives the price in force
        )
        for entry in sorted(history, key=lambda entry: entry["Timestamp"]):
            self.spot[instance_type, entry["AvailabilityZone"]] = float(entry["SpotPrice"])


def _attempt(
    fetch: Callable[[], None], outcomes: dict[tuple[str, str], str | None], key: tuple[str, str]
) -> None:
    try:
        fetch()
        outcomes[key] = None
    except CloudError as error:
        outcomes[key] = error.refusal.code
    except Exception as error:  # the price list is free-form JSON, and no price is worth a failed `ray up`
        outcomes[key] = type(error).__name__
