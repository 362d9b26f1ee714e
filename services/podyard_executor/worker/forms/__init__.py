"""The four forms that a program can take, and how a worker takes the steps of each.

Each form is a package (`train`, `step`, `pipeline`, `map`) with a `plan.py` and a `runner.py`. A
runner imports its plan, never the other way round. `base` has the interface that the worker's loop
uses, `registry` lists the forms, and `program_import` imports a user's program. The other modules
hold what several forms share. Imports point downwards in this list:

    program_import > registry > train, step, pipeline > evaluation > map > the shared modules

Words (`worker.data` defines sample, batch, field, partition and run):

- A *form* is one of the types that a program returns: `Train`, `Step`, `Pipeline` or `Map`.
- A *plan* is a program after tracing. Making one opens no backend, so the template makes it once
  and every worker that it forks inherits it.
- A *runner* holds a plan's state on one worker's devices, and takes its steps.
- The *state* is all that a job needs to go on, as a flat list of arrays. The *manifest* names them.
- *Shapes* are a pytree with a `jax.ShapeDtypeStruct` in the place of each array.
- A *ballot* is one worker's votes on whether to stop, checkpoint or snapshot after a step.
- To *launch* a step is to queue its work on the devices, and to *finish* it is to read its result.
  In between it is *in flight*. A runner *runs ahead* if it launches a step while one is in flight.
- To *donate* an array is to let JAX reuse its memory for a result, after which it cannot be read.
- A metric's *sums* are its total and its weight. They are added up over a batch, then divided.
"""
