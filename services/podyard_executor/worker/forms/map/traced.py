"""A `Map`'s function and data, as both a `Map` job and an evaluation use them."""

import contextlib
import functools
import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

import jax

from podyard_executor.worker.data.batches import Batches
from podyard_executor.worker.data.shuffle import SampleId
from podyard_executor.worker.data.sources import as_dataset
from podyard_executor.worker.devices.executables import Executable, Executables
from podyard_executor.worker.devices.sharding import MeshLayout
from podyard_executor.worker.forms import tracing
from podyard_executor.worker.forms.map import aggregates
from podyard_executor.worker.state.arrays import PyTree, from_arrays, to_arrays
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Map

_DEFAULT_PARTITIONS = 8
_MOST_STEPS = 2**31 - 1
#: With `tolerate_failures`, this many samples are tried for one whose shapes can be read.
_MOST_EXAMPLES = 1000


class _Arguments(NamedTuple):
    """The shapes of what the compiled function takes."""

    state: list[jax.ShapeDtypeStruct]
    batch: list[jax.ShapeDtypeStruct]


class TracedMap:
    """A `Map` whose function has been traced for a state of given shapes."""

    def __init__(
        self,
        program: Map,
        state_shapes: PyTree,
        seed: int,
        name: str = "",
        layout: MeshLayout | None = None,
    ) -> None:
        """Only an evaluation has a `name`. A sharded state comes with an abstract `layout`."""
        self.program, self.name, self._state_shapes = program, name, state_shapes
        self.length, self.batch_size = len(as_dataset(program.data)), int(program.batch_size)
        self.steps = -(-self.length // self.batch_size)
        if self.steps > _MOST_STEPS:
            raise InvalidInput(
                f"a Map makes one pass over its data, which has {self.length:,} samples; "
                "does it repeat for ever?"
            )
        self.batches = self._open_batches(seed)
        self._state_leaves = jax.eval_shape(to_arrays, state_shapes)
        self._label = f"map-{name.encode().hex()}"
        # JAX caches this function's trace, so learning the outputs' shapes costs no second one.
        self._apply = jax.jit(self._apply_fn, inline=True)
        self._trace_for_device = functools.cache(self._trace)
        if layout:
            with jax.sharding.use_abstract_mesh(layout.mesh):
                outputs = self._apply.eval_shape(*self._mesh_arguments(layout))
        else:
            outputs = self._apply.eval_shape(*self._arguments(self.partition_rows()))
            self._trace_for_device(self.partition_rows())  # Now, so that no worker has to.
        #: The shapes of what `fn` returns.
        self.outputs = tracing.shapes_of(outputs)
        self.columns = aggregates.columns_of(self.outputs, program.aggregate)

    def partition_rows(self, devices: int = 1) -> int:
        """The number of rows in one partition, for a job of this many devices."""
        partitions = int(self.program.partitions or max(_DEFAULT_PARTITIONS, devices))
        return -(-self.batch_size // partitions)

    def padded_batch_size(self, layout: MeshLayout) -> int:
        """The batch size, rounded up so that it divides among the mesh's batch axes."""
        axes = jax.tree.leaves(tuple(layout.batch.spec))
        return self.batch_size + -self.batch_size % math.prod(layout.mesh.shape[a] for a in axes)

    def samples(self, step: int, start: int, stop: int) -> range:
        """The samples in rows `start` to `stop` of a batch. There are fewer where the data ends."""
        return range(self.length)[step * self.batch_size :][: self.batch_size][start:stop]

    def read(self, samples: range, rows: int) -> PyTree | None:
        """The samples, stacked and padded to `rows`; or `None` if they are to be skipped."""
        with self.tolerating_failure(samples):
            return self.batches.stack([SampleId(0, index) for index in samples], rows)
        return None

    def check(self) -> None:
        """Read the first batch, so that bad data shows before the job is submitted."""
        self.read(self.samples(0, 0, self.batch_size), self.batch_size)

    @contextlib.contextmanager
    def tolerating_failure(self, samples: range) -> Iterator[None]:
        """Log and swallow an error that these samples cause, if the program asks for that."""
        try:
            yield
        except Exception as error:
            out_of_memory = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
            # After a fault of the GPU itself, every later sample would be skipped too.
            if out_of_memory or "CUDA_ERROR_" in str(error) or not self.program.tolerate_failures:
                raise
            why = "; ".join([repr(error)[:300], *getattr(error, "__notes__", ())])
            print(f"podyard: skipped samples {samples[0]} to {samples[-1]}: {why}", file=sys.stderr)

    def device_executables(self, rows: int, executables: Executables) -> list[Executable]:
        """For each local device, the function over one partition of `rows` rows."""
        return executables.for_each_device(f"{self._label}-{rows}", self._trace_for_device(rows))

    def mesh_executable(self, layout: MeshLayout, executables: Executables) -> Executable:
        """The function over a whole padded batch, which all devices compute together."""

        def build() -> jax.stages.Compiled:
            with jax.set_mesh(layout.mesh):
                jitted = jax.jit(self._flat_outputs, out_shardings=layout.replicated)
                return jitted.lower(*self._mesh_arguments(layout)).compile()

        return executables.for_mesh(self._label, layout.mesh, build)

    def _apply_fn(self, state: list[jax.Array], batch: list[jax.Array]) -> PyTree:
        samples = jax.tree.unflatten(jax.tree.structure(self.batches.shapes), batch)
        outputs = self.program.fn(from_arrays(self._state_shapes, state), samples)
        return aggregates.per_row(outputs, len(batch[0]))

    def _flat_outputs(self, state: list[jax.Array], batch: list[jax.Array]) -> list[jax.Array]:
        """An executable can be stored only if none of the user's classes is in its signature."""
        return jax.tree.leaves(self._apply(state, batch))

    def _trace(self, rows: int) -> jax.stages.Traced:
        return jax.jit(self._flat_outputs).trace(*self._arguments(rows))

    def _arguments(self, rows: int) -> _Arguments:
        return _Arguments(self._state_leaves, jax.tree.leaves(self.batches.shapes_of(rows)))

    def _mesh_arguments(self, layout: MeshLayout) -> _Arguments:
        state, batch = self._arguments(self.padded_batch_size(layout))
        return _Arguments(
            [leaf.update(sharding=s) for leaf, s in zip(state, layout.shardings, strict=True)],
            [leaf.update(sharding=layout.batch) for leaf in batch],
        )

    def _open_batches(self, seed: int) -> Batches:
        attempt = functools.partial(Batches, self.program, seed, 1, name=f"map/{self.name}")
        if self.program.tolerate_failures:
            for example in range(min(self.length, _MOST_EXAMPLES)):
                with contextlib.suppress(Exception):
                    return attempt(example=example)
        return attempt()
