"""Read-only answers to users: job status, why a job waits, queues, and dry runs.

Nothing here emits an event. A *dry run* tells what would become of a job that is not submitted.
"""
