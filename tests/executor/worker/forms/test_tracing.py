import jax.numpy as jnp

from podyard_executor.worker.forms.tracing import means_of_loss


def totals(loss, metrics):
    return {name: float(mean[0]) for name, mean in means_of_loss((loss, metrics)).items()}


def test_metrics_of_one_name_are_all_kept():
    assert totals(1.0, {"loss": 2.0}) == {"loss": 1, "loss~": 2}
    assert totals(1.0, {"a/b": 3.0, "a": {"b": 2.0}}) == {"loss": 1, "a/b": 2, "a/b~": 3}


def test_the_loss_repeated_as_a_metric_is_reported_once():
    loss = jnp.ones(())
    assert totals(loss, {"loss": loss}) == {"loss": 1}
