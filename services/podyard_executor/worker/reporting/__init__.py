"""A worker's exchange with its executor, and what the worker measures in order to report it.

    channel      the socket to the executor
    orders       what comes in: stop, and unpin a slot
    progress     what goes out: a *progress report*, ten times a second
    partitions   where each partition of a step is, for `podyard partitions`
    stopwatch    where the worker's time goes, for the job's goodput
    tensorboard  the job's metrics as event files

A *phase* is what a worker is doing now, such as computing or saving; membership watches it for
hangs. An *activity* is what its time is counted as in the goodput.
"""
