"""One job on this host. Start with `hosted.HostedJob`, which owns all the rest.

- An *assignment* is what membership wants of this host for one job. Its *share* is the chips that
  the job has here. A host with no share is a *keeper*: it only holds snapshots, and may *mirror*
  (keep copying) those of a job's only worker (`snapshot_mirror`).
- A *worker* is the job's process on this host in one generation (`worker_handle`). It runs a
  *command*, which is any executable (`commands`), or a *program*, which is Python code that
  Podyard's own loop drives (`program_worker`).
- An *ending* is an order to end a worker: `stop` at a step boundary, or `kill` at once. An *exit*
  says how a worker did end.
- An *outcome* is an exit that is the job's own doing, such as finishing or raising. It is kept on
  disk, so that the job never runs again by mistake (`outcome_store`).

`saver` writes checkpoints, `precompile` compiles for sizes that the job may soon have, and
`log_shipping` and `progress` publish to the bus. `memory` holds all of a host's jobs to their
`memory_gb`. `output_copying` has the job's *outputs*, the files that it makes, copied to storage.
"""
