"""The JAX side of an executor. It runs only in templates and in the processes forked from them.

A *template* is a process that has imported and traced a job's program, but has opened no device.
A *worker* is a fork of it that takes the job's steps on one host, for one generation. A
generation's workers are its *gang*, and a worker's *rank* is its place there.

At the top is a worker's life:

    template    loads the program, and forks workers, checkpoint writers and compilers
    loop        joins the gang, then takes steps until the job or the generation ends
    script/     what a command that keeps its own loop has in place of these
    restore     finds the state that a generation starts from
    checkpoint_writer
                the life of a child that writes a checkpoint

These use the rest, in which each imports only those below it:

    checkpoint_loading
                  `podyard.load`: a checkpoint as a user wants it
    forms/        what a step is for `Train`, `Step`, `Pipeline` and `Map`
    snapshots/    state in host memory, for fast recovery
    checkpoints/  state in durable storage
    data/         from a dataset to a device
    devices/      the gang, its devices, and the compiled code that runs on them
    state/        a program's state as named arrays
    reporting/    the exchange with the executor, and what is measured for it
    exit_reasons  from an exception to the reason for a worker's exit
"""
