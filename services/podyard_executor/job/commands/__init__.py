"""A job that is a command, as its executor sees it.

A command is only a process and an exit code, unless a *script* in it uses `podyard.report` or
`podyard.CheckpointManager` (see `worker.script`).

    hosting         all that the command has on this host
    command_worker  one generation's process, and how it is asked to end
    link            the socket on which a script attaches
    fast_restart    what makes the next start fast: a template to fork, and JAX's cache
    script_saver    writes a script's snapshot to storage when the script cannot
"""
