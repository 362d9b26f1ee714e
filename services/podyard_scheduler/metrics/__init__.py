"""The scheduler's Prometheus series: of the whole cluster, of each job, and of waits.

The names of series are public, since dashboards and alerts use them.
"""
