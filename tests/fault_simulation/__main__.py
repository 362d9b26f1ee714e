"""Run many seeds, or show all that happens in one."""

import argparse
import sys
import time
import traceback

from fault_simulation.cluster import Cluster
from fault_simulation.provisioning import ProvisionedCluster


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many to run")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seed", type=int, help="replay this one, with a line for each event")
    parser.add_argument("--provisioner", action="store_true", help="with pods from a cloud")
    options = parser.parse_args()
    kind = ProvisionedCluster if options.provisioner else Cluster
    if options.seed is not None:
        kind(options.seed, trace=print).run()
        return 0
    failed = events = faults = 0
    for seed in range(options.first, options.first + options.seeds):
        try:
            cluster = kind(seed).run()
            events, faults = events + cluster.events, faults + cluster.faults
        except Exception as error:
            failed += 1
            where = traceback.extract_tb(error.__traceback__)[-1]
            print(f"seed {seed}: {error!r} in {where.name}", flush=True)
    print(
        f"{options.seeds - failed} of {options.seeds} seeds passed, with {faults} faults and "
        f"{events} events, in {time.process_time():.0f} s of processor time"
    )
    return 1 if failed else 0


sys.exit(main())
