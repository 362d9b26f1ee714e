"""A module for each screen, and for four of a job's tabs: its events, log, outputs and stacks."""
