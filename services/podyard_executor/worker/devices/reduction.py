"""Adding all devices' partitions, and collecting the workers' votes.

This is an all-reduce, made of a reduce-scatter and an all-gather. XLA's own would add in an order
that depends on the number of devices, so here the collectives only move data. They do so level by
level: among a host's devices, then among a slice's hosts, then among slices. At each level:

1. Each member of a group cuts its subtrees' sums into a stripe for every member.
2. An all-to-all brings stripe n of every sum to member n.
3. Member n adds its stripes in the order of `sum_order`, into the subtrees of the group's run.

So a slower network is handed only a stripe of what the faster one carried. All-gathers in the
opposite order then give every device the whole result.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from podyard_executor.worker.devices import sum_order
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang

#: A partition's result, or a sum of them.
Buckets = list[jax.Array]


class Reduced(NamedTuple):
    """The result of one step's reduction. The devices may still be working on it."""

    #: A row for each device of the gang.
    ballots: ArrayLike
    #: The sum of all partitions: a copy on each local device.
    totals: list[Buckets]


def levels_of(devices: Sequence[jax.Device]) -> tuple[int, ...]:
    """The numbers of slices, of hosts in a slice and of devices in a host.

    A level whose groups are not all alike is merged with the next. CPU devices are one level, since
    their programs are compiled ahead by a process that knows only their number.
    """
    count = len(devices)
    if devices[0].platform == "cpu":
        return (count,)
    group_sizes = [count]
    for attribute in "slice_index", "process_index":
        groups = itertools.groupby(getattr(device, attribute, 0) for device in devices)
        size, *others = {len(list(group)) for _, group in groups}
        if not others and group_sizes[-1] % size == 0:
            group_sizes.append(size)
    levels = (outer // inner for outer, inner in itertools.pairwise([*group_sizes, 1]))
    return tuple(level for level in levels if level > 1) or (1,)


def mesh_of(devices: Sequence[jax.Device], levels: Sequence[int] = ()) -> Mesh:
    """A mesh with an axis for each level, by default the devices' own. The slowest is first."""
    levels = levels or levels_of(devices)
    return Mesh(np.reshape(np.array(devices), levels), [f"level{n}" for n in range(len(levels))])


def sums_per_device(runs: Sequence[range], *, exact: bool) -> int:
    """How many sums the reduction takes from every device: as many as any of them has."""
    root = range(runs[-1].stop)
    return max(len(sum_order.subtrees(root, run)) for run in runs) if exact else 1


def lower(
    mesh: Mesh,
    runs: Sequence[range],
    buckets: Sequence[jax.ShapeDtypeStruct],
    votes: int,
    *,
    exact: bool = True,
) -> jax.stages.Lowered:
    """The program `(ballots, first sum, [further sums]) -> (everybody's ballots, the total)`.

    `runs` has each device's partitions, and a ballot has `votes` numbers. The first bucket is flat.
    Each device's sums lie along the first axis, and so do the copies of the total, which take the
    place of the first sum. Unless it is `exact`, the compiler's own all-reduce does the adding.
    """
    sharding = _by_device(mesh)

    def spread(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(_joined(like.shape, mesh), like.dtype, sharding=sharding)

    mapped = jax.shard_map(
        functools.partial(_reduce_in_order, mesh, runs) if exact else _reduce_in_any_order,
        mesh=mesh,
        in_specs=sharding.spec,
        out_specs=(PartitionSpec(), sharding.spec),
        check_vma=False,
    )
    ballots, one = spread(jax.ShapeDtypeStruct((votes,), np.float32)), list(map(spread, buckets))
    further = [one] * (sums_per_device(runs, exact=exact) - 1)
    return jax.jit(mapped, donate_argnums=1).lower(ballots, one, further)


class Reduction:
    """The compiled reduction for one gang and one assignment of partitions to its devices."""

    def __init__(
        self,
        gang: Gang,
        executables: Executables,
        runs: Sequence[range],
        buckets: Sequence[jax.ShapeDtypeStruct],
        votes: int,
        *,
        exact: bool = True,
    ) -> None:
        self._gang, self.runs = gang, runs
        self.sums_per_device = sums_per_device(runs, exact=exact)
        mesh = self._mesh = mesh_of(gang.devices)
        self._sharding = _by_device(mesh)
        if len(gang.devices) > 1:
            self._reduce = executables.for_mesh(
                f"reduction-{xxhash.xxh3_64_hexdigest(repr((list(runs), exact)).encode())}",
                mesh,
                lambda: lower(mesh, runs, buckets, votes, exact=exact).compile(),
            )

    def __call__(self, sums: list[list[Buckets]], own_votes: Sequence[Sequence[float]]) -> Reduced:
        """Launch it with the sums and the ballot of each local device. All workers call it.

        A device's first sum is donated. One that has fewer than `sums_per_device` fills up with
        any arrays of the same shapes.
        """
        local, mine = self._gang.local, np.array(own_votes, np.float32)
        if len(self._gang.devices) == 1:
            return Reduced(mine, [sums[0][0]])
        ballots = self._join(*map(jax.device_put, mine, local))
        first, *further = jax.tree.map(self._join, *sums)
        votes, totals = self._reduce(ballots, first, further)
        shards = [{s.device: s.data for s in total.addressable_shards} for total in totals]
        copies = [[shard[device] for shard in shards] for device in local]
        return Reduced(votes.addressable_data(0), copies)

    def _join(self, *parts: jax.Array) -> jax.Array:
        """One global array over the arrays that the local devices already hold, with no copy."""
        shape = _joined(parts[0].shape, self._mesh)
        return jax.make_array_from_single_device_arrays(shape, self._sharding, list(parts))


def _reduce_in_any_order(
    ballot: jax.Array, sums: Buckets, _: list[Buckets]
) -> tuple[jax.Array, Buckets]:
    mesh = jax.sharding.get_abstract_mesh()
    rows = jnp.zeros((mesh.size, ballot.size)).at[jax.lax.axis_index(mesh.axis_names)].set(ballot)
    reduced: tuple[jax.Array, Buckets] = jax.lax.psum((rows, sums), mesh.axis_names)
    return reduced


def _reduce_in_order(
    mesh: Mesh, runs: Sequence[range], ballot: jax.Array, first: Buckets, further: list[Buckets]
) -> tuple[jax.Array, Buckets]:
    levels = [_Level(mesh, axis, runs) for axis in reversed(range(len(mesh.axis_names)))]

    def scatter(sums: jax.Array, axis: int) -> jax.Array:
        for level in levels:
            sums = level.add_stripes(sums, axis + 1)
        return sums[0]

    def gather(stripe: jax.Array, axis: int) -> jax.Array:
        """As integers, since a TPU gathers by adding zeros, which would turn -0.0 into 0.0."""
        bits = jax.lax.bitcast_convert_type(stripe, jnp.dtype(f"uint{8 * stripe.dtype.itemsize}"))
        for name in mesh.axis_names:
            bits = jax.lax.all_gather(bits, name, axis=axis, tiled=True)
        return jax.lax.bitcast_convert_type(bits, stripe.dtype)

    def reduce_flat(sums: jax.Array, extra: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Also gathers `extra` from every device, which saves it a collective of its own."""
        flat, size = sums.reshape(len(sums), -1), sums[0].size
        stripe = scatter(jnp.pad(flat, ((0, 0), (0, -size % mesh.size))), 0)
        rows = gather(jnp.concatenate([extra.astype(stripe.dtype), stripe])[None], 0)
        return rows[:, : extra.size], rows[:, extra.size :].ravel()[:size].reshape(sums.shape[1:])

    def reduce(sums: jax.Array) -> jax.Array:
        for axis, length in enumerate(sums.shape[1:]):
            if length % mesh.size == 0:
                return gather(scatter(sums, axis), axis)
        return reduce_flat(sums, ballot[:0])[1]

    head, *rest = (jnp.stack(parts) for parts in zip(first, *further, strict=True))
    ballots, head = reduce_flat(head, ballot)
    # Stripes are cut by the fastest level first, so they lie in the order of the transposed mesh.
    stripe_of_device = np.arange(mesh.size).reshape(mesh.axis_sizes[::-1]).T.ravel()
    return ballots[stripe_of_device], [head, *map(reduce, rest)]


#: For each subtree of a group's run: where its parts arrive, nested in pairs as they are added.
_Additions = tuple["int | _Additions", ...]


class _Level:
    """One level of the reduction, in which the members of each group add up what they hold."""

    def __init__(self, mesh: Mesh, axis: int, runs: Sequence[range]) -> None:
        self._name, self._outer = mesh.axis_names[axis], mesh.axis_names[:axis]
        root, members = range(runs[-1].stop), mesh.axis_sizes[axis]
        of_members = _merge(runs, math.prod(mesh.axis_sizes[axis + 1 :]))
        slots = sums_per_device(of_members, exact=True)
        places = {
            node: number % members * slots + nth
            for number, run in enumerate(of_members)
            for nth, node in enumerate(sum_order.subtrees(root, run))
        }
        of_groups = [
            tuple(_additions(node, places) for node in sum_order.subtrees(root, run))
            for run in _merge(of_members, members)
        ]
        #: All devices run one program, but at uneven sizes groups hold different parts of the tree.
        self._kinds = list(dict.fromkeys(of_groups))
        self._kind_of_group = np.array([self._kinds.index(kind) for kind in of_groups], np.int32)

    def add_stripes(self, sums: jax.Array, axis: int) -> jax.Array:
        """From a member's sums, one in each row, to its stripe along `axis` of the group's sums."""
        received = jax.lax.all_to_all(sums, self._name, axis, 0, tiled=True)
        branches = [functools.partial(self._add, kind) for kind in self._kinds]
        if len(branches) == 1:
            return branches[0](received)
        kind = jnp.asarray(self._kind_of_group)[jax.lax.axis_index(self._outer)]
        added: jax.Array = jax.lax.switch(kind, branches, received)
        return added

    def _add(self, kind: _Additions, received: jax.Array) -> jax.Array:
        def total(part: int | _Additions) -> jax.Array:
            return received[part] if isinstance(part, int) else total(part[0]) + total(part[1])

        sums = [total(part) for part in kind]
        # A group with fewer subtrees than the rest passes one on again, and nobody reads it.
        return jnp.stack(sums + sums[:1] * (max(map(len, self._kinds)) - len(sums)))


def _additions(node: range, places: dict[range, int]) -> int | _Additions:
    def pair(left: int | _Additions, right: int | _Additions) -> int | _Additions:
        return left, right

    return sum_order.total(node, places.__getitem__, pair, places)


def _merge(runs: Sequence[range], count: int) -> list[range]:
    """Joins every `count` adjacent runs into one."""
    return [range(runs[at].start, runs[at + count - 1].stop) for at in range(0, len(runs), count)]


def _joined(shape: tuple[int, ...], mesh: Mesh) -> tuple[int, ...]:
    return (mesh.size * shape[0], *shape[1:])


def _by_device(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))
