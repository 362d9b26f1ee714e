"""Names for values that Python's types cannot describe more exactly."""

from typing import Any, TypeAlias

#: Any nesting of containers that JAX can flatten. The user chooses its structure.
PyTree: TypeAlias = Any
#: One array of a program's state, wherever it is: a JAX or NumPy array, an array that is read from
#: storage when it is sliced, or only a shape where another worker holds the values.
StateArray: TypeAlias = Any
