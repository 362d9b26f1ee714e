"""What membership decides about one job, as functions of a `TurnContext`.

running_generation      a job that steps: when its generation ends
worker_health           whether a worker has died or hangs, and `loader_health` its data
between_generations     a job that does not step: when its next generation starts, and from what
restart_backoff         how long it waits after a death
saved_state             its snapshots and checkpoints
scaling, size_search    its size
package_pins, outputs   what its hosts install, and what they keep
"""
