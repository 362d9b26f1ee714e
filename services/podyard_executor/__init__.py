"""The executor: the agent that runs a host's workers. Only `worker` imports JAX."""
