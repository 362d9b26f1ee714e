"""One scheduling pass, which decides who starts, grows, shrinks or is preempted.

Start reading at `planner.Planner.run`. A pass acts only by emitting events through its
`context.SchedulingContext`, so the service, the simulator and forecasts all run the same code.

head
    A job whose turn it is and which cannot start now.
reservation
    Capacity that is kept for a head, as in EASY backfill. It lasts for one pass. It is unrelated to
    a job file's `reservation`, which says whether the job is shared, exclusive or preemptible.
shadow time
    The time at which a head can start, if running jobs end when they are expected to.
backfill
    Starting a later job early, because it ends by the shadow time or uses only devices that the
    head will not need.
victim
    A running job that a head may take devices from. Its *ground* is the rule that allows that.
"""
