"""Elastic JAX training on shared TPU, GPU and CPU hosts."""
