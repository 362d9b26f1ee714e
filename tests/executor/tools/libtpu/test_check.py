"""`podyard check --compile`, as a user runs it."""

import json

import pytest

from support import podyard, write_files

pytestmark = pytest.mark.tpu

GIB = 2**30
FILES = {
    "job.toml": """
        program = "model:program"
        steps = 1
        [resources]
        accelerator = "v5e"
        topology = "2x2"
    """,
    "model.py": """
        import jax, jax.numpy as jnp, numpy as np, optax, podyard

        def program(leaves=2, rows=2**11, tokens=8):
            def loss(params, batch, key):
                spread = jnp.sin(batch[0, :, None] * params[0][0, 0] + batch[0, None, :])
                return jnp.mean((spread @ spread) ** 2) + sum(jnp.sum(p**2) for p in params)

            return podyard.Train(
                init=lambda key: [jnp.ones((rows, 2**13))] * leaves,
                loss=loss,
                optimizer=optax.adam(1e-3),
                data=np.ones((4, tokens), np.float32),
                batch_size=4,
                partitions=4,
            )
    """,
}


@pytest.fixture
def check(tmp_path):
    return lambda *words: podyard("check", "job.toml", *words, cwd=write_files(tmp_path, FILES))


def test_memory_is_reported_for_each_chip(check):
    done = check("--compile", "--json")
    assert done.returncode == 0, done.stderr
    compiled = json.loads(done.stdout)["compiled"]
    weights = 2 * 2**11 * 2**13 * 4
    assert (compiled["accelerator"], compiled["devices"]) == ("v5e", 4)
    assert compiled["bytes_per_chip"]["state"] == pytest.approx(3 * weights, rel=0.01)
    assert 4 * weights <= compiled["peak_bytes_per_chip"] <= 10 * weights
    assert 15 * GIB < compiled["limit_bytes_per_chip"] <= 16 * GIB


def test_activations_that_do_not_fit_are_caught(check):
    done = check("--compile", "--for", "v6e-4", "--set", "params.tokens=131072")
    assert done.returncode == 2
    assert "its gradient alone does not fit in a chip's memory" in done.stderr
    assert "Traceback" not in done.stderr


def test_too_many_devices_are_caught(check):
    done = check("--compile", "--for", "v5e-4", "--slices", "2")
    assert done.returncode == 2
    assert "that is 8 devices, but the job has only 4 partitions" in done.stderr
