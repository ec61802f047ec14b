"""Plays many storms: `python -m tests.simulation --seeds 1000`. `--seed N` tells the story of one."""

import argparse
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests import network_guard
from tests.simulation.invariants import Violation
from tests.simulation.narrator import Narrator
from tests.simulation.play import play
from tests.simulation.storm import KINDS


def kind_of(seed):
    return KINDS[seed % len(KINDS)]


def attempt(seed, memory):
    try:
        return play(seed, kind_of(seed), memory)
    except Violation as violation:
        return str(violation)
    except Exception as error:
        return f"exception: {error!r} at {traceback.extract_tb(error.__traceback__)[-1]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many to play")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--seed", type=int, help="play only this one, and tell all that happens")
    parser.add_argument("--stand-ins", action="store_true", help="use the real back ends, which is slower")
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    network_guard.install()
    if options.seed is not None:
        print(dict(play(options.seed, kind_of(options.seed), not options.stand_ins, watch=Narrator)))
        return 0
    seeds, began, tally, failed = (
        range(options.first, options.first + options.seeds),
        time.monotonic(),
        Counter(),
        0,
    )
    with ProcessPoolExecutor(options.processes) as pool:
        for seed, result in zip(
            seeds, pool.map(partial(attempt, memory=not options.stand_ins), seeds), strict=True
        ):
            if isinstance(result, str):
                failed += 1
                print(f"seed {seed} ({kind_of(seed)}): {result}", flush=True)
            else:
                tally += result
    print(f"{len(seeds) - failed} of {len(seeds)} seeds passed in {time.monotonic() - began:.0f} s")
    print(", ".join(f"{count:,} {what}" for what, count in tally.items()))
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
