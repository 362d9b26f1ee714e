"""The devices of one generation: opening them, compiling for them, and moving arrays among them.

Nothing here knows of program forms, datasets or snapshots; those are built on this package.

    gang              the workers of one generation, joined by `jax.distributed`
    executables       compiled programs, cached on disk and shared between hosts
    executable_store  the same in durable storage, beside the checkpoints
    deviceless_tpu    TPUs that can be compiled for with no chip at hand
    sharding          a program's mesh and shardings, and putting host arrays on them
    collectives       an all-gather, and a transfer from one group of devices to another
    sum_order         the fixed tree in which partitions are added
    reduction         the all-reduce that adds in that order
    jax_internals     every private name of JAX that Podyard uses

The words that they use:

    rank              a worker's number in its gang; JAX's process index may differ from it
    partition         a fixed share of the global batch, computed whole on one device
    run               the adjacent partitions that one device computes in a step
    subtree           partitions whose sum is one node of the fixed tree
    bucket            one flat array, into which many gradients are packed to be added together
    vote              a number that a worker sends to all others with a step's reduction, such as
                 whether it wants to stop; a ballot is all the votes of one device
    free axis    the one axis of a mesh, of size -1, that takes up the devices that are left
"""
