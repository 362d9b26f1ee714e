"""The three real cores, with simulated hosts, bus, logs and clocks, under seeded faults.

`make simulate-faults` runs 10,000 seeds, and `make simulate-faults SEED=7` shows what one does.
"""
