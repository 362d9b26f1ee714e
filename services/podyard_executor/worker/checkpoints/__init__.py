"""Checkpoints: a program's state in durable storage, as a plain Orbax pytree.

Orbax alone can read one. Podyard's own *metadata* goes into Orbax's custom metadata: the step, the
manifest, and a checksum for each chunk of each array. One process writes a checkpoint, from a
snapshot; any number read it, each by itself. Names and folders are in `common.checkpoint_paths`.

    metadata         what Podyard stores beside the arrays, and its format number
    writing          a state to a checkpoint
    reading          a checkpoint to a state, and whether it suits a program
    orbax_io         Orbax, set up to work in one process and a chunk at a time
    orbax_internals  the only module that uses Orbax's private names
"""
