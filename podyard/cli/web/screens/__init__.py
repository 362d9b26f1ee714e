"""A module for each screen, and for four tabs of `job`: `story`, `log`, `outputs` and `stacks`."""
