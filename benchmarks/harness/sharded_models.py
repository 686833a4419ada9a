"""Small models as trainers shard them, and the meshes that they train on."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.experimental import pallas as pl
from jax.sharding import AxisType

BATCH_AXES = "data", "fsdp", "expert"


@dataclasses.dataclass(frozen=True)
class Layout:
    """A mesh. Its axes are named for what they split, and a model leaves out those it lacks."""

    sizes: dict[str, int]
    kind: AxisType = AxisType.Auto

    def mesh(self, devices=None):
        shape = tuple(self.sizes.values())
        devices = np.reshape((devices or jax.devices())[: math.prod(shape)], shape)
        return jax.sharding.Mesh(devices, tuple(self.sizes), axis_types=(self.kind,) * len(shape))

    def spec(self, *entries):
        """Returns a spec of those of the named axes that the mesh has."""
        entries = [x if isinstance(x, tuple) else (x,) for x in entries]
        return P(*(tuple(name for name in x if name in self.sizes) or None for x in entries))

    def tokens(self, *features):
        return self.spec(BATCH_AXES, "context", *features)

    def pin(self, x, spec):
        if self.kind == AxisType.Explicit:
            return jax.sharding.reshard(x, spec)
        return lax.with_sharding_constraint(x, spec)

    def einsum(self, formula, a, b, spec):
        if self.kind == AxisType.Explicit:
            return jnp.einsum(formula, a, b, out_sharding=spec)
        return self.pin(jnp.einsum(formula, a, b), spec)

    def look_up(self, table, tokens):
        if self.kind == AxisType.Explicit:
            return table.at[tokens].get(out_sharding=self.tokens(None))
        return self.pin(table[tokens], self.tokens(None))


def normalised(x, gain):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6) * gain).astype(
        x.dtype
    )


@dataclasses.dataclass(frozen=True)
class Llama:
    """A decoder of scanned, checkpointed layers. `dtype` is that of its activations."""

    on: Layout
    layers: int = 2
    width: int = 64
    hidden: int = 128
    heads: int = 2
    vocabulary: int = 128
    examples: int = 8
    length: int = 8
    dtype: type = jnp.float32

    def block_leaves(self):
        """Returns each leaf of the feed-forward block, as its shape and the axes that split it."""
        up = (self.width, self.hidden), ("fsdp", "tensor")
        return {"gate": up, "up": up, "down": ((self.hidden, self.width), ("tensor", "fsdp"))}

    def leaves(self):
        square, gain = (self.width, self.width), ((self.width,), (None,))
        layer = dict.fromkeys("qkv", (square, ("fsdp", "tensor")))
        layer |= {"o": (square, ("tensor", "fsdp")), "first": gain, "second": gain}
        layer |= self.block_leaves()
        return {
            "embed": ((self.vocabulary, self.width), ("tensor", "fsdp")),
            "head": ((self.width, self.vocabulary), ("fsdp", "tensor")),
            "layers": {k: ((self.layers, *s), (None, *axes)) for k, (s, axes) in layer.items()},
        }

    def _each(self, fn):
        return jax.tree.map(lambda x: fn(*x), self.leaves(), is_leaf=lambda x: type(x) is tuple)

    def shapes(self, dtype=jnp.float32):
        return self._each(lambda shape, _: jax.ShapeDtypeStruct(shape, dtype))

    def specs(self):
        return self._each(lambda _, axes: self.on.spec(*axes))

    def params(self):
        rng = np.random.default_rng(0)
        return self._each(lambda s, _: rng.standard_normal(s, np.float32) / math.sqrt(s[-2]))

    def batch(self):
        """Returns the tokens and their targets, and the spec of both."""
        size = 2, self.examples, self.length
        return tuple(
            np.random.default_rng(1).integers(self.vocabulary, size=size)
        ), self.on.tokens()

    def linear(self, x, own, name, split=None):
        return self.on.einsum("bti,io->bto", x, own[name].astype(x.dtype), self.on.tokens(split))

    def attention(self, x, own):
        on, everywhere = self.on, self.on.spec(BATCH_AXES, None, "tensor", None)
        q, k, v = (self.linear(x, own, name, "tensor") for name in "qkv")
        q, k, v = (y.reshape(*y.shape[:2], self.heads, -1) for y in (q, k, v))
        k, v = on.pin(k, everywhere), on.pin(v, everywhere)
        scores = on.einsum("bqhd,bkhd->bhqk", q, k, on.spec(BATCH_AXES, "tensor", "context", None))
        causal = np.tri(self.length, dtype=bool)
        weights = jax.nn.softmax(scores / math.sqrt(q.shape[-1]) + jnp.where(causal, 0, -1e4))
        mixed = on.einsum("bhqk,bkhd->bqhd", weights.astype(x.dtype), v, on.tokens("tensor", None))
        return self.linear(mixed.reshape(x.shape), own, "o")

    def block(self, x, own):
        gate, up = (self.linear(x, own, name, "tensor") for name in ("gate", "up"))
        return self.linear(jax.nn.silu(gate) * up, own, "down")

    def loss(self, params, batch):
        @jax.checkpoint
        def layer(x, own):
            x = x + self.attention(normalised(x, own["first"]), own)
            return x + self.block(normalised(x, own["second"]), own), None

        x = self.on.look_up(params["embed"].astype(self.dtype), batch[0])
        x, _ = lax.scan(layer, x, params["layers"])
        logits = self.linear(normalised(x, 1), params, "head", "tensor").astype(jnp.float32)
        is_target = batch[1][..., None] == np.arange(self.vocabulary)
        return (jax.nn.logsumexp(logits, -1) - (logits * is_target).sum(-1)).mean()


@dataclasses.dataclass(frozen=True)
class Mixture(Llama):
    """Its block sends each token to one expert, and drops those for which that has no room.

    Attributes:
        form: With "einsum", XLA moves the tokens. Otherwise a `shard_map` sorts them, and
            multiplies by `ragged_dot`, or with "pallas" by a kernel.
        gathers: The `shard_map` gathers its own weights along "fsdp".
    """

    experts: int = 4
    form: str = "ragged"
    gathers: bool = False
    check_vma: bool = False

    def block_leaves(self):
        return {
            "router": ((self.width, self.experts), (None, None)),
            "up": ((self.experts, self.width, self.hidden), ("expert", "fsdp", "tensor")),
            "down": ((self.experts, self.hidden, self.width), ("expert", "tensor", "fsdp")),
        }

    def block(self, x, own):
        gates = jax.nn.softmax(self.linear(x, own, "router"))
        up, down = (own[name].astype(x.dtype) for name in ("up", "down"))
        routed = self._by_einsum if self.form == "einsum" else self._in_shard_map
        return routed(x, gates.argmax(-1), up, down) * gates.max(-1, keepdims=True)

    def _by_einsum(self, x, choice, up, down):
        on, room = self.on, 2 * self.length // self.experts
        chosen = on.pin(choice[..., None] == np.arange(self.experts), on.spec(BATCH_AXES))
        places = chosen.cumsum(1)[..., None] == 1 + np.arange(room)
        dispatch = on.pin((places & chosen[..., None]).astype(x.dtype), on.tokens(None, None))
        spec = lambda last: on.spec("expert", ("data", "fsdp"), None, last)  # noqa: E731
        sent = on.pin(
            on.einsum("btec,bti->ebci", dispatch, x, on.spec(None, BATCH_AXES)), spec(None)
        )
        hidden = jax.nn.silu(on.einsum("ebci,eio->ebco", sent, up, spec("tensor")))
        back = on.pin(
            on.einsum("ebci,eio->ebco", hidden, down, spec(None)), on.spec(None, BATCH_AXES)
        )
        return on.einsum("btec,ebci->bti", dispatch, back, on.tokens(None))

    def _in_shard_map(self, x, choice, up, down):
        on, count = self.on, self.on.sizes.get("expert", 1)
        local, inner = self.experts // count, "fsdp" if self.gathers else None
        specs = on.tokens(None), on.tokens()
        specs += on.spec("expert", inner, "tensor"), on.spec("expert", "tensor", inner)

        def exchanged(x):
            return lax.all_to_all(x, "expert", 0, 0, tiled=True) if count > 1 else x

        @jax.shard_map(in_specs=specs, out_specs=on.tokens(None), check_vma=self.check_vma)
        def run(x, choice, up, down):
            if self.gathers and "fsdp" in on.sizes:
                up = lax.all_gather(up, "fsdp", axis=1, tiled=True)
                down = lax.all_gather(down, "fsdp", axis=2, tiled=True)
            rows, choice = x.reshape(-1, self.width), choice.ravel()
            # Each owner of experts has the same room for this device's tokens.
            owner, room = choice // local, min(len(rows), 2 * len(rows) // count)
            rank = (jax.nn.one_hot(owner, count, dtype=int).cumsum(0) - 1)[
                np.arange(len(rows)), owner
            ]
            slot = jnp.where(rank < room, owner * room + rank, count * room)
            sent = jnp.zeros((count * room, self.width), x.dtype).at[slot].add(rows, mode="drop")
            which = jnp.zeros(count * room, int).at[slot].add(choice % local, mode="drop")
            rows, which = exchanged(sent), exchanged(which)
            order, sizes = jnp.argsort(which), jnp.bincount(which, length=local)
            product = grouped_kernel if self.form == "pallas" else lax.ragged_dot
            out = product(jax.nn.silu(product(rows[order], varied(up), sizes)), varied(down), sizes)
            out = lax.psum(out, "tensor") if "tensor" in on.sizes else out
            out = exchanged(out[jnp.argsort(order)])
            return out.at[slot].get(mode="fill", fill_value=0).reshape(x.shape)

        def varied(w):
            missing = tuple(set(on.sizes) - jax.typeof(w).mat.varying)
            return lax.pcast(w, missing, to="varying") if self.check_vma else w

        return run(*map(on.pin, (x, choice, up, down), specs))


def _kernel_product(a, b):
    def kernel(a, b, out):
        out[...] = jnp.einsum("eij,ejk->eik", a[...], b[...])

    like = jax.ShapeDtypeStruct((*a.shape[:2], b.shape[2]), a.dtype)
    return pl.pallas_call(kernel, like, interpret=True)(a, b)


def _by_group(rows, sizes):
    group = jnp.searchsorted(sizes.cumsum(), jnp.arange(len(rows)), side="right")
    return (group == jnp.arange(len(sizes))[:, None])[..., None]


@jax.custom_vjp
def grouped_kernel(rows, weights, sizes):
    """`ragged_dot` by Pallas kernels, with a derivative of its own, as Megablox has."""
    return _kernel_product(_by_group(rows, sizes) * rows, weights).sum(0)


def _backward(saved, cotangent):
    rows, weights, sizes = saved
    own = _by_group(rows, sizes) * rows
    to_weights = _kernel_product(own.mT, jnp.broadcast_to(cotangent, (len(own), *cotangent.shape)))
    return grouped_kernel(cotangent, weights.mT, sizes), to_weights, None


grouped_kernel.defvjp(lambda *args: (grouped_kernel(*args), args), _backward)


@dataclasses.dataclass(frozen=True)
class Adapted(Llama):
    """LoRA: each matrix of a layer is frozen, and has a pair of thin ones that are trained."""

    rank: int = 8

    def leaves(self):
        base, adapters = super().leaves(), {}
        for name, (shape, (_, *axes)) in base["layers"].items():
            if len(shape) == 3:
                adapters[f"{name}_a"] = (*shape[:2], self.rank), (None, axes[0], None)
                adapters[f"{name}_b"] = (self.layers, self.rank, shape[2]), (None, None, axes[1])
        return {"base": base, "adapters": adapters}

    def linear(self, x, own, name, split=None):
        y = super().linear(x, own, name, split)
        if f"{name}_a" not in own:
            return y
        return y + super().linear(super().linear(x, own, f"{name}_a"), own, f"{name}_b", split)

    def loss(self, params, batch):
        base = lax.stop_gradient(params["base"])
        return super().loss(base | {"layers": base["layers"] | params["adapters"]}, batch)


@dataclasses.dataclass(frozen=True)
class ConvNet(Llama):
    """Plain, grouped and depthwise convolutions along time, with a norm over the batch."""

    def leaves(self):
        kernels = {"plain": self.width, "grouped": self.width // 2, "depthwise": 1}
        found = {k: ((3, x, self.width), (None, None, None)) for k, x in kernels.items()}
        return found | {"head": ((self.width, self.vocabulary), ("fsdp", "tensor"))}

    def batch(self):
        x = np.random.default_rng(1).standard_normal((self.examples, self.length, self.width), "f")
        return (x,), self.on.spec(BATCH_AXES)

    def loss(self, params, batch):
        x, spec = batch[0], self.on.spec(BATCH_AXES, None, None)
        for name in ("plain", "grouped", "depthwise"):
            groups, numbers = self.width // params[name].shape[1], ("NWC", "WIO", "NWC")
            x = lax.conv_general_dilated(x, params[name], [1], "SAME", None, None, numbers, groups)
            x = jnp.tanh((x - x.mean((0, 1))) * lax.rsqrt(x.var((0, 1)) + 1e-3))
        head = self.on.einsum(
            "bti,io->bto", x, params["head"], P(*spec[:2], *self.on.spec("tensor"))
        )
        return jnp.sin(head).mean()


def bytes_along(collectives, mesh, names):
    """Returns the bytes of audited collectives on the mesh axes `names`, and those on the others.

    A collective along both kinds counts as two stages, the larger of which takes the other axes.
    """
    near = far = 0.0
    for x in collectives:
        own = math.prod(mesh.shape[name] for name in x.axes if name in names)
        others = math.prod(mesh.shape[name] for name in x.axes if name not in names)
        share = own * (others - 1) / (own * others - 1)
        near, far = near + (1 - share) * x.bytes_sent, far + share * x.bytes_sent
    return near, far
