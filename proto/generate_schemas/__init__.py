"""Writes proto/schemas from the structs: `make schemas`. It is no part of the wheel."""
