"""Deals whole matrices out to the devices that hold their shares, so that work is done once.

Each matrix gets one owner. An all-to-all takes the shares to the owners, each works through its
own matrices, and a second all-to-all takes the shares of the results back.
"""

import collections
import functools
import heapq
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import derivatives
from gradopt_jax.backend.layout import Buffer, Layout, Rule
from gradopt_jax.mesh import axes, shards
from gradopt_jax.mesh.axes import Axis, Names
from gradopt_jax.mesh.division import Division

SCOPE = "gradopt_jax_dealt"
"""The name around these collectives."""
Arrays = list[jax.Array]
Hand = tuple[int, ...]
"""How many matrices of each job one device owns."""


class Job(NamedTuple):
    """The same work on each of some matrices.

    Attributes:
        fn: From one matrix's whole inputs to a list of its whole results.
        cost: About how many operations `fn` takes.
        shares: For each input, this device's share, with a first axis that numbers the matrices.
        inputs: How each input of one matrix is divided.
        outputs: How each result is to be divided.
    """

    fn: Callable[..., Arrays]
    cost: float
    shares: Sequence[jax.Array]
    inputs: Sequence[Division]
    outputs: Sequence[Division]


def run(jobs: Sequence[Job]) -> list[Arrays]:
    """Returns this device's shares of each job's results, which are stacked as its inputs are."""
    alike: dict[frozenset[Hashable], list[int]] = collections.defaultdict(list)
    for i, job in enumerate(jobs):
        alike[frozenset(_names([job]))].append(i)
    found: dict[int, Arrays] = {}
    for members in alike.values():
        own = [jobs[i] for i in members]
        if _names(own):
            found.update(zip(members, _dealt(own, _names(own)), strict=True))
        else:
            found.update({i: jax.vmap(jobs[i].fn)(*jobs[i].shares) for i in members})
    return [found[i] for i in range(len(jobs))]


def hands(counts: Sequence[int], costs: Sequence[float], devices: int) -> list[Hand]:
    """Gives the costliest matrix that is left to the device with the least work, until none is.

    Devices with equal hands are neighbours in the result.
    """
    found = [[0] * len(counts) for _ in range(devices)]
    loads = [(0.0, device) for device in range(devices)]
    for job in sorted(range(len(counts)), key=lambda i: -costs[i]):
        for _ in range(counts[job]):
            load, device = loads[0]
            found[device][job] += 1
            heapq.heapreplace(loads, (load + costs[job], device))
    return sorted(map(tuple, found), reverse=True)


def _names(jobs: Sequence[Job]) -> Names:
    return shards.names_in(x.spec for job in jobs for x in (*job.inputs, *job.outputs))


class _Message(NamedTuple):
    """Packs lists of arrays, which have a first axis for the devices, into a buffer a dtype.

    Attributes:
        lengths: By dtype, the length of the longest list, to which the others are padded.
    """

    lengths: dict[jnp.dtype, int]

    @classmethod
    def for_any_of(cls, lists: Sequence[Sequence[jax.ShapeDtypeStruct]]) -> "_Message":
        dtypes = dict.fromkeys(x.dtype for likes in lists for x in likes)
        return cls(
            {k: max(sum(x.size for x in own if x.dtype == k) for own in lists) for k in dtypes}
        )

    def pack(self, arrays: Arrays, devices: int) -> Arrays:
        buffers = []
        for dtype, length in self.lengths.items():
            own = [x for x in arrays if x.dtype == dtype and x.size]
            buffer = Buffer(tuple(x.shape[1:] for x in own), least_part=length)
            buffers.append(buffer.pack(own, 1) if own else jnp.zeros((devices, length), dtype))
        return buffers

    def unpack(self, buffers: Arrays, likes: Sequence[jax.ShapeDtypeStruct]) -> Arrays:
        layout = Layout.plan([x.shape for x in likes], [Rule(x.dtype) for x in likes])
        by_dtype, found = dict(zip(self.lengths, buffers, strict=True)), []
        for members, buffer in zip(layout.members, layout.buffers, strict=True):
            found.append(buffer.unpack(by_dtype[likes[members[0]].dtype][:, : buffer.filled], 1))
        return layout.by_array(found)


def _dealt(jobs: Sequence[Job], names: Names) -> list[Arrays]:
    axis = axes.find(names, "")
    dealt = hands([len(x.shares[0]) for x in jobs], [x.cost for x in jobs], axis.size)
    # A crew is a run of devices with one hand. They share their compiled code.
    crews = collections.Counter(dealt)
    dtypes = [[x.dtype for x in job.shares] for job in jobs]
    results = list(map(_result_dtypes, jobs))
    given = {x: _likes(x, [job.inputs for job in jobs], dtypes) for x in crews}
    made = {x: _likes(x, [job.outputs for job in jobs], results) for x in crews}
    there, back = (_Message.for_any_of(list(x.values())) for x in (given, made))

    def work(hand: Hand, buffers: Arrays) -> Arrays:
        arrived, found = iter(there.unpack(buffers, given[hand])), []
        for job in itertools.compress(jobs, hand):
            stacks = [next(arrived) for _ in job.inputs]
            found += jax.vmap(functools.partial(_on_owner, job, names), 1, 1)(*stacks)
        return axes.varying_like(back.pack(found, axis.size), buffers)

    def exchanged(buffers: Arrays) -> Arrays:
        with jax.named_scope(SCOPE):
            buffers = axes.varying_like(buffers, [axis.index(), *buffers])
            return [_all_to_all(axis, x) for x in buffers]

    # Send each crew its matrices.
    starts, sent = [0] * len(jobs), []
    for hand, size in crews.items():
        own = []
        for i in (i for i, count in enumerate(hand) if count):
            start, starts[i] = starts[i], starts[i] + size * hand[i]
            own += [
                x[start : starts[i]].reshape(size, hand[i], *x.shape[1:]) for x in jobs[i].shares
            ]
        sent.append(there.pack(own, size))
    buffers = exchanged([jnp.concatenate(x) for x in zip(*sent, strict=True)])

    crew = jnp.int32([list(crews).index(hand) for hand in dealt])[axis.index()]
    buffers = exchanged(lax.switch(crew, [functools.partial(work, x) for x in crews], buffers))

    # Put each job's results in a row again.
    pieces: list[list[Arrays]] = [[[] for _ in job.outputs] for job in jobs]
    for hand, size in crews.items():
        first = dealt.index(hand)
        arrays = iter(back.unpack([x[first : first + size] for x in buffers], made[hand]))
        for of_result in itertools.chain(*itertools.compress(pieces, hand)):
            of_result.append(lax.collapse(next(arrays), 0, 2))
    return [list(map(jnp.concatenate, of_job)) for of_job in pieces]


def _all_to_all(axis: Axis, x: jax.Array) -> jax.Array:
    if x.dtype != jnp.bfloat16:
        return axis.all_to_all(x)
    # XLA widens bfloat16 inside CPU collectives, so it travels as uint16.
    moved = axis.all_to_all(lax.stop_gradient(x).view(jnp.uint16)).view(x.dtype)
    return derivatives.as_if_collective(axis.names, axis.all_to_all, moved, x)


def _on_owner(job: Job, names: Names, *stacks: jax.Array) -> Arrays:
    """Returns all devices' shares of one matrix's results, given all shares of its inputs."""
    wholes = [own.joined(x, names) for own, x in zip(job.inputs, stacks, strict=True)]
    return [own.stacked(x, names) for own, x in zip(job.outputs, job.fn(*wholes), strict=True)]


def _result_dtypes(job: Job) -> list[jnp.dtype]:
    pairs = zip(job.inputs, job.shares, strict=True)
    likes = [jax.ShapeDtypeStruct(own.shape, x.dtype) for own, x in pairs]
    return [x.dtype for x in jax.eval_shape(job.fn, *likes)]


def _likes(
    hand: Hand, divisions: Sequence[Sequence[Division]], dtypes: Sequence[Sequence[jnp.dtype]]
) -> list[jax.ShapeDtypeStruct]:
    """Describes what one device exchanges with the owner of a hand."""
    likes = []
    for count, of_job, own_dtypes in zip(hand, divisions, dtypes, strict=True):
        for own, dtype in zip(of_job, own_dtypes, strict=True):
            likes += [jax.ShapeDtypeStruct((count, *own.local_shape), dtype)] * (count > 0)
    return likes
