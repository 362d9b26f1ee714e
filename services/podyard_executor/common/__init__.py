"""What the executor and its child processes both use. Nothing here imports JAX.

- A *snapshot* is a job's state at one step, in host memory. A replicated state is one *whole*
  snapshot. A sharded state is in *parts*, one a host, and a `Cut` lists where all of them are.
- A *slot* is a file in memory that holds one snapshot or one part (`snapshot_slots`). A slot is
  *pinned* while it is being written to storage, and must not change until it is unpinned.
- A *checkpoint* is a snapshot in durable storage (`checkpoint_paths`). One host, its *lead*, asks
  the others to write a *share* of it each (`share_requests`).
- A *peer* is another host of the same job, from which snapshots and executables are fetched
  (`peers`).
- An *order* is a message from the executor to a child process, and a *child message* goes the other
  way (`protocol`).
- The *sample cache* keeps a job's samples from one worker to the next (`sample_cache`).
"""
