"""The exact optimum: an integer program over every way to fill a node, with no code of the planner's."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy.optimize import LinearConstraint, milp

from benchmarks.workloads import Group, Machine, Need

Kind = tuple[Need, int]  # with the number of its STRICT_SPREAD gang, or -1


class Program:
    """One variable for each machine and each set of bundles that it can hold."""

    def __init__(self, menu: Sequence[Machine], groups: Sequence[Group]) -> None:
        wanted: Counter[Kind] = Counter()
        for number, group in enumerate(groups):
            if group.strategy == "STRICT_PACK":
                wanted[Need(*map(sum, zip(*group.bundles, strict=True))), -1] += 1
            else:
                wanted.update(
                    (need, number if group.strategy == "STRICT_SPREAD" else -1) for need in group.bundles
                )
        kinds = list(wanted.items())
        columns = [(m, filling) for m in menu for filling in _fillings(kinds, m.gpus, m.cpus, frozenset())]
        self._machines = [machine for machine, _ in columns]
        self._cover = LinearConstraint(
            np.array([filling for _, filling in columns]).T, lb=list(wanted.values())
        )

    def best(self) -> dict[str, int]:
        """The fewest GPUs, and of those the lowest price."""
        gpus = [machine.gpus for machine in self._machines]
        fewest = self._solve(gpus)
        assert fewest is not None
        same_gpus = LinearConstraint(gpus, ub=np.dot(gpus, fewest))
        cheapest = self._solve([machine.usd_per_hour for machine in self._machines], same_gpus)
        assert cheapest is not None
        counts: Counter[str] = Counter()
        for machine, count in zip(self._machines, cheapest, strict=True):
            counts[machine.name] += count
        return dict(+counts)

    def is_hosted_by(self, counts: Mapping[str, int]) -> bool:
        names = sorted({machine.name for machine in self._machines})
        rows = [[machine.name == name for machine in self._machines] for name in names]
        bought = LinearConstraint(np.array(rows, float), ub=[counts.get(name, 0) for name in names])
        return self._solve([0] * len(self._machines), bought) is not None

    def _solve(self, costs: Sequence[float], *more: LinearConstraint) -> list[int] | None:
        result = milp(costs, constraints=[self._cover, *more], integrality=1, options={"mip_rel_gap": 0})
        return [round(count) for count in result.x] if result.success else None


def _fillings(
    kinds: Sequence[tuple[Kind, int]], gpus: int, cpus: int, spread: frozenset[int]
) -> Iterator[tuple[int, ...]]:
    if not kinds:
        yield ()
        return
    ((need, gang), wanted), *rest = kinds
    for count in range((wanted if gang < 0 else int(gang not in spread)) + 1):
        if need.gpus * count <= gpus and need.cpus * count <= cpus:
            taken = spread | {gang} if count else spread
            for others in _fillings(rest, gpus - need.gpus * count, cpus - need.cpus * count, taken):
                yield (count, *others)
