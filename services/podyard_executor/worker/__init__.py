"""The JAX side of an executor. It runs only in templates and in the processes forked from them."""
