"""From what the scheduler is told to the events of its own log.

`user_requests` handles users' verbs, and `service_events` the events of layout and membership and
workers' progress. Both use `lifecycle` to stop and end jobs. Nothing here chooses which job gets
devices: that is `planning`.

dependency, dependent
    A job that names another in `after`, or starts from its checkpoint, is its dependent.
stop
    An order that a job be paused, cancelled or failed. The job takes that state once it has
    *settled*, which is when membership says that none of its processes is left.
"""
