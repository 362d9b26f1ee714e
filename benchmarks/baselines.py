"""What Podyard is measured against: a plain `jax.distributed` loop, and that loop under Ray Train.

A loop is named as "module:function" in workloads/. It is a generator that takes `saved` (a step
and a state, or None) and keywords, and yields each finished step with a function that gives its
state for pickling.
"""

import contextlib
import importlib
import json
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

WORKLOADS = Path(__file__).parent.absolute() / "workloads"
CHECKPOINT_EVERY = 20


def plain_steps(loop, workers, steps, watch=None, **params):
    """The times at which rank 0 finished each step. `watch` is given the processes meanwhile."""
    address = f"127.0.0.1:{_free_port()}"
    processes = [
        subprocess.Popen(
            [
                sys.executable,
                __file__,
                "plain",
                json.dumps([loop, params, address, workers, rank, steps]),
            ],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
        )
        for rank in range(workers)
    ]
    try:
        with watch([process.pid for process in processes]) if watch else contextlib.nullcontext():
            outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return json.loads(outputs[0].splitlines()[-1])


def ray_recoveries(loop, workers, kills, python=sys.executable, **params):
    """Seconds from each SIGKILL of a worker to the next finished step.

    Ray looks for cloud services, so it runs in a network namespace that has only loopback.
    """
    isolate = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    inner = [python, __file__, "ray", json.dumps([loop, params, workers, kills])]
    tuned = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
        "JAX_PLATFORMS": "cpu",
    }
    done = subprocess.run(
        [*isolate, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *inner],
        env=os.environ | tuned,
        capture_output=True,
        text=True,
        timeout=120 + 90 * kills,
    )
    results = [line for line in done.stdout.splitlines() if line.startswith("recoveries ")]
    if not results:
        raise RuntimeError(f"the Ray baseline failed:\n{done.stderr[-3000:]}")
    return json.loads(results[0].partition(" ")[2])


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _join(address, workers, rank):
    import jax

    # Podyard waits for the coordinator too; without it gRPC's back-off would cost a second.
    while rank:
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", int(address.split(":")[1]))).close()
            break
        time.sleep(0.005)
    jax.distributed.initialize(
        address,
        workers,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )


def _load(loop):
    sys.path.insert(0, str(WORKLOADS))
    module, _, function = loop.partition(":")
    return getattr(importlib.import_module(module), function)


def _plain_worker(loop, params, address, workers, rank, steps):
    _join(address, workers, rank)
    times = [time.time() for _ in zip(range(steps), _load(loop)(None, **params), strict=False)]
    if rank == 0:  # Nobody reads the other ranks meanwhile, so a long line would block them.
        print("\n" + json.dumps(times))


def _ray_worker(config):
    import jax
    import ray.train
    from ray.train.collective import broadcast_from_rank_zero

    folder, rank = Path(config["folder"]), ray.train.get_context().get_world_rank()
    jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # On CPU, JaxTrainer leaves this to the user.
    _join(broadcast_from_rank_zero(f"127.0.0.1:{_free_port()}"), config["workers"], rank)
    saved = None
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as path:
            saved = pickle.loads(Path(path, str(rank)).read_bytes())
    for step, state in _load(config["loop"])(saved, **config["params"]):
        with (folder / "steps").open("a") as log:
            log.write(f"{time.time()} {rank} {os.getpid()}\n")
        if step % CHECKPOINT_EVERY == 0:
            with tempfile.TemporaryDirectory() as path:
                Path(path, str(rank)).write_bytes(pickle.dumps((step, state())))
                ray.train.report({}, checkpoint=ray.train.Checkpoint.from_directory(path))


def _ray_driver(loop, params, workers, kills):
    import ray
    from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.jax import JaxTrainer

    def steps_of_new_worker(old, rank):
        while True:
            rows = [line.split() for line in (folder / "steps").read_text().split("\n")[:-1]]
            own = [
                (float(t), int(pid)) for t, r, pid in rows if int(r) == rank and int(pid) not in old
            ]
            if len(own) > CHECKPOINT_EVERY + 5:
                return own, {int(pid) for _, _, pid in rows}
            time.sleep(0.2)

    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        (folder / "steps").touch()
        ray.init(
            num_cpus=workers + 1,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=str(folder / "ray"),
        )
        trainer = JaxTrainer(
            _ray_worker,
            train_loop_config={"folder": path, "loop": loop, "params": params, "workers": workers},
            scaling_config=ScalingConfig(num_workers=workers),
            run_config=RunConfig(
                storage_path=str(folder / "runs"),
                failure_config=FailureConfig(max_failures=-1),
                checkpoint_config=CheckpointConfig(num_to_keep=2),
            ),
        )
        threading.Thread(target=trainer.fit, daemon=True).start()
        own, seen = steps_of_new_worker(set(), 0)
        recoveries = []
        for kill in range(kills):
            killed_at = time.time()
            os.kill(own[0][1], 9)
            own, seen = steps_of_new_worker(seen, (kill + 1) % workers)
            recoveries.append(own[0][0] - killed_at)
        print("\nrecoveries", json.dumps(recoveries), flush=True)
        ray.shutdown()
    os._exit(0)


if __name__ == "__main__":
    {"plain": _plain_worker, "ray": _ray_driver}[sys.argv[1]](*json.loads(sys.argv[2]))
