"""The transformer's plain loop as a script: python script.py orbax|podyard STEPS"""

import json
import os
import sys
import time

import jax
import orbax.checkpoint as ocp
import transformer
from jax.sharding import NamedSharding, PartitionSpec

import podyard

is_podyards, steps = sys.argv[1] == "podyard", int(sys.argv[2])
jax.distributed.initialize()
mesh, first_state, loop = transformer.parts()
whole = NamedSharding(mesh, PartitionSpec())
options = ocp.CheckpointManagerOptions(save_interval_steps=100, max_to_keep=2)
kind = podyard.CheckpointManager if is_podyards else ocp.CheckpointManager
manager = kind(os.environ["PODYARD_CHECKPOINT_DIR"], options=options)
if done := manager.latest_step():
    shapes = jax.eval_shape(first_state)
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), shapes)
    first = manager.restore(done, args=ocp.args.StandardRestore(like))
else:
    first = jax.jit(first_state, out_shardings=whole)()
print(f"began after {done or 0}")
times = []
for step, state, loss in loop(done or 0, first):
    float(loss)  # As the baselines do.
    times.append(time.time())
    if is_podyards:
        podyard.report(step, loss=loss)
    manager.save(step, args=ocp.args.StandardSave(state))
    if step == steps:
        break
manager.close()
if jax.process_index() == 0:
    print("times", json.dumps(times[::50]))
