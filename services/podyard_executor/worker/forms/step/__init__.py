"""`podyard.Step`: the user's own step function, compiled as one program over a mesh of devices.

The state is sharded as the program says, and XLA inserts the collectives. So a step has only one
partition, and the executable depends on the job's size.

A *mesh spec* is the program's rules for its mesh and shardings, and a *layout* is what they give
for one set of devices. Both are defined in `worker.devices.sharding`.
"""
