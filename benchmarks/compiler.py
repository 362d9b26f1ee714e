"""What the TPU compiler counts for `Train` and `Step` at real size, against plain JAX.

    python benchmarks/compiler.py [train step] [--emulate] [--layers N]

It needs libtpu, but no TPU. With --emulate the CPU compiler stands in, on as many devices. Its
collectives are those of a TPU, but its memory and its fusion are not.
"""

import argparse
import math
import sys
from pathlib import Path

import jax

from podyard_executor.tools import tpu_compile
from podyard_shared.topology.accelerators import parse_slice

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import compiler_counts

CHIPS_PER_HOST = 4
MOST_CHIPS = 256


def devices_of(target, slices, options):
    """The devices, and the levels that CPUs are to pretend to have."""
    tpu, shape = parse_slice(target)
    if not options.emulate:
        return tpu_compile.tpu_devices(tpu, shape, slices), ()
    levels = slices, math.prod(shape) // CHIPS_PER_HOST, CHIPS_PER_HOST
    return jax.devices()[: math.prod(levels)], [level for level in levels if level > 1]


def train(options):
    for target, slices in ("v6e-16", 1), ("v6e-16", 2), ("v6e-256", 1):
        devices, levels = devices_of(target, slices, options)
        ratios = compiler_counts.train_ratios(devices, 2048, options.layers or 20, slices, levels)
        print(f"Train, {ratios.parameters / 1e9:.2f}B on {slices} x {target}:")
        print(f"  memory {ratios.memory:.2f} times a pmean step's (target: at most 1.15)")
        if sent := ratios.bytes_between_slices:
            print(f"  bytes between slices {sent:.2f} times (target: at most 1.6)")


def step(options):
    devices, _ = devices_of("v5e-256", 1, options)
    ratios = compiler_counts.step_ratios(devices, 4096, options.layers or 40)
    print(
        f"Step with FSDP, {ratios.parameters / 1e9:.2f}B on v5e-256: memory {ratios.memory:.2f} "
        f"and bytes accessed {ratios.bytes_accessed:.2f} times the bare function's "
        "(target: at most 1.05)"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (train, step)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--emulate", action="store_true", help="use the CPU compiler")
    parser.add_argument("--layers", type=int, help="fewer layers, for a quick try")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    if options.emulate:
        jax.config.update("jax_num_cpu_devices", MOST_CHIPS)
        print("The CPU compiler's counts, which are not a TPU's:")
    for name in options.parts:
        parts[name](options)
