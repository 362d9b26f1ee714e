"""Checkpoints: a program's state in durable storage, as a plain Orbax pytree.

Orbax alone can read one. Podyard writes and reads Orbax's files itself, through TensorStore, since
Orbax knows no S3, takes some paths for patterns, and needs all its writers in one JAX gang.

An array is stored in *chunks*. Each host writes a *share* of the chunks from its own snapshot, and
reads it back. One of them, the *lead*, then joins the shares and *commits* the checkpoint. No file
is written twice. Names and folders are in `common.checkpoint_paths`.

    ocdbt.process_N/      one share: a database of chunks, and their checksums
    manifest.ocdbt, d/    a database that points into all the shares
    _METADATA             the tree, for Orbax
    _CHECKPOINT_METADATA  Podyard's *metadata*: the step, the manifest, each chunk's checksum
    commit_success.txt    written last

The modules:

    metadata     what Podyard stores beside the arrays, and its format number
    orbax_files  the names and the JSON that make a folder an Orbax checkpoint
    databases    TensorStore: opening databases and arrays, and what its errors mean
    shares       which host writes which chunk
    writing      a state to a checkpoint
    reading      a checkpoint to a state, and whether it suits a program
    frozen       arrays that never change, which are stored once beside the checkpoints
    foreign      the arrays of a checkpoint that Orbax itself wrote
    trial        trying storage with a small checkpoint
"""
