"""What the scheduler remembers, how each event changes it, and the index over it.

`model.State` is the stored state, and only `apply` changes it. The names of its fields, and of
those of every struct in it, are the snapshot format and cannot be changed. `index.JobIndex` is
derived from the state so that decisions are fast, and is never stored.

live job
    A job that has not ended, or that still holds something.
shares
    The devices that a job should hold, as one share for each host.
plan
    An allocation that the layout service has yet to confirm or refuse.
footprint
    All that no other job may be given: a job's confirmed, planned and releasing shares.
claim
    Hosts that are being cleared for one job, by preemption or by moves, and are kept for it.
target
    The number of workers that a job should have. An elastic job may run with fewer.
short
    Said of a job that has lost hosts, has too few to run, and keeps the rest while it waits.
subqueue
    The waiting jobs of one queue that make the same resource request, in order.
capacity
    What can still be given out: free devices, within queues' limits and the pool's cap.
service
    The device-seconds that a job has had. `least_served` orders jobs by levels of it.
"""
