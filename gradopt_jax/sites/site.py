"""`Site`: the interface, and what all processes of a site do together."""

import contextlib
import math
import os
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax

from gradopt_jax.backend import boxes
from gradopt_jax.checks.arguments import check_integer, check_real, check_transformation
from gradopt_jax.codecs import trees
from gradopt_jax.codecs.quantize import Quantize
from gradopt_jax.codecs.trees import CodecOrRule
from gradopt_jax.diloco.nesterov import outer_nesterov
from gradopt_jax.sites import containers, transfer
from gradopt_jax.sites.leader import Leader, Order
from gradopt_jax.sites.member import Terms
from gradopt_jax.sites.transfer import Home
from gradopt_jax.stats.sites import SiteStats
from gradopt_jax.sync.feedback.setting import Feedback, Setting

_TWO_BITS = Quantize(2)
_ERRORS = ValueError, TypeError, ConnectionError, ImportError, OSError, RuntimeError
# Several processes have to wait for each other to agree, so they do that only so often in a round.
_CHECKS_A_ROUND = 8


class Site:
    """Makes this JAX job one of several that train a model together, and meet only in a store.

    Each site trains with its own, unchanged step. Every `sync_every` steps it posts its compressed
    progress, and in the background all sites apply the same outer step. Sites may differ in size,
    sharding and speed, and may die, join or leave at any time. If a site has several processes,
    all of them make each call, but for `stats`.

    Args:
        url: Where the run is kept: a folder, or a `file://`, `s3://`, `gs://` or `az://` URL.
        name: This site's, of letters, digits, "-" and "_". A restarted site takes its old name.
        params: A pytree, or an NNX module, which is then changed in place. A new run starts from
            those of its first site. Only floating-point arrays are synced, and of a module, its
            `nnx.Param`s.
        sync_every: After how many of its own steps this site posts.
        codec: A codec, a rule `(path, leaf) -> codec`, or None. It must be that of the run.
        outer: The optimizer of the agreed parameters, by default `outer_nesterov()`. It must be
            that of the run.
        quorum: How many sites must post before a round can close.
        grace: For how many seconds a round that has its quorum waits for the other live sites.
        error_feedback: The share of a post's rounding error that is added to the next one.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     site = gx.Site(folder, "paris", {"w": jnp.zeros(2)})
        ...     params = site.step({"w": site.params["w"] + 1})
        ...     site.close(params)["w"].tolist(), site.stats().round
        ([1.0, 1.0], 1)
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        name: str,
        params: Any,
        sync_every: int = 50,
        codec: CodecOrRule = _TWO_BITS,
        outer: optax.GradientTransformation | None = None,
        quorum: int = 1,
        grace: float = 30.0,
        *,
        error_feedback: Setting = 0.6,
    ) -> None:
        _check(url, name, sync_every, outer, quorum, grace)
        rule, feedback = trees.as_rule(codec, "Site"), Feedback("Site", error_feedback).setting
        self._label, self._sync_every = f'Site "{name}" in {os.fspath(url)}', sync_every
        self._stride = max(sync_every // _CHECKS_A_ROUND, 1) if jax.process_count() > 1 else 1
        self._weights: list[Any] = []
        self._leader: Any = None
        self._is_closing = self._is_closed = False
        with self._labelled():
            tree = containers.tree_of(params)
            if not (found := containers.synced(tree)):
                raise ValueError("params has no floating-point array.")
        self._numbers, self._paths = list(found), [path for path, _ in found.values()]
        self._homes = [Home.of(x) for _, x in found.values()]
        self._chunk = transfer.chunk_for(sum(math.prod(x.shape) for x in self._homes))
        # Only the other leaves are kept, so that the caller's arrays can be freed.
        self._module = params if boxes.is_module(params) else None
        self._tree = containers.with_arrays(tree, self._numbers, [0.0] * len(found))
        arrays = [transfer.fetched(x, self._chunk) for _, x in found.values()]

        def join() -> int:
            own = containers.with_arrays(tree, self._numbers, arrays, keeps=False)
            how = Terms(quorum, grace), rule, feedback, outer or outer_nesterov()
            self._leader = Leader(url, name, own, self._paths, *how)
            weakref.finalize(self, self._leader.worker.stop)
            return self._leader.has_loaded

        self._must_read = bool(self._decided(join))
        if self._module is not None:
            containers.holding(params, self._agreed(tree))
            self._must_read = False

    @property
    def params(self) -> Any:
        """A copy of the agreed parameters, as of the last round that `step` has applied."""
        self._must_read = False
        return containers.holding(self._module, self._agreed(self._tree), in_place=False)

    def step(self, params: Any, weight: Any = 1) -> Any:
        """Counts one training step, posts if that is due, and applies the rounds that have closed.

        Args:
            params: The parameters after the step. Their arrays may be deleted, as by donation.
            weight: That of the step's work in the sites' mean, such as its count of tokens.

        Returns:
            The parameters to train on with.
        """
        self._check_open()
        if not self._weights:  # Under `jit` there would be no later call to find a fault in.
            self._arrays(containers.tree_of(params))
        if not isinstance(weight, jax.Array | np.ndarray):  # An array is read at the next post.
            _check_weight(weight)
        self._weights.append(weight)
        steps = len(self._weights)
        if steps % self._stride and steps != self._sync_every:
            return params
        order = Order(self._decided(lambda: self._leader.order(steps >= self._sync_every)))
        if Order.RESET in order:
            self._weights.clear()
        if order & (Order.MERGE | Order.RESET):
            params = self._replaced(params, keeps_progress=Order.MERGE in order)
        if Order.POST in order:
            self._post(params, is_final=False)
        return params

    def close(self, params: Any) -> Any:
        """Posts the last progress, leaves the run, and returns the agreed parameters.

        It waits up to `grace` for the other sites, so those that end together get the same result.
        If the store stays out of reach it raises, and can be called again.

        Args:
            params: The site's parameters. Their arrays are deleted, as by donation.
        """
        if self._is_closed or not self._is_closing:
            self._check_open()
            self._post(params, is_final=True)
            self._is_closing = True
        self._decided(lambda: self._leader.finish() or 0)
        self._is_closed = True
        return self._replaced(params, keeps_progress=False)

    def stats(self) -> SiteStats:
        """Returns the rounds, members, bytes and waits so far. Only process 0 has figures."""
        return self._leader.worker.stats(self._leader.waited) if self._leader else SiteStats()

    def _check_open(self) -> None:
        if self._is_closing:
            raise ValueError(f"{self._label}: it has left the run. To go on, make a new Site.")
        if self._must_read:
            raise ValueError(
                f"{self._label}: the run has other parameters than those that it was given. Train "
                "from the run's: params = site.params."
            )

    @contextlib.contextmanager
    def _labelled(self) -> Iterator[None]:
        """Says in an error's message which site it is about."""
        try:
            yield
        except _ERRORS as error:
            kind = next(x for x in _ERRORS if isinstance(error, x))
            raise kind(f"{self._label}: {error}") from error

    def _decided(self, decide: Callable[[], int]) -> int:
        """Returns on all processes what `decide` returns on the leader, or raises on all."""
        result, failure = 0, None
        try:
            with self._labelled():
                result = decide() if transfer.is_leader() else 0
        except Exception as error:
            failure = error
        text = str(failure or "")
        kind = next((i for i, x in enumerate(_ERRORS) if isinstance(failure, x)), -1)
        result, kind, length = transfer.from_leader([int(result), kind, len(text.encode())])
        if length and jax.process_count() > 1:
            text = transfer.text_from_leader(text, length)
        if failure or length:
            raise failure or _ERRORS[kind](text)
        return result

    def _arrays(self, tree: Any) -> list[Any]:
        with self._labelled():
            found = containers.synced(tree)
            given = {path: (x.shape, x.dtype) for path, x in found.values()}
            wanted = {path: x[:2] for path, x in zip(self._paths, self._homes, strict=True)}
            for path in [*given, *wanted]:
                if given.get(path) != wanted.get(path):
                    raise ValueError(
                        f'"{path}" is now {given.get(path, "absent")}, but was '
                        f"{wanted.get(path, 'absent')}. Pass parameters like those that made it."
                    )
        self._numbers = list(found)
        return [x for _, x in found.values()]

    def _post(self, params: Any, is_final: bool) -> None:
        arrays = self._arrays(containers.tree_of(params))
        weights, self._weights = jax.device_get(self._weights), []
        arrays = [transfer.fetched(x, self._chunk) for x in arrays]

        def post() -> int:
            each = [float(np.sum(x, dtype=np.float64)) for x in weights]
            for x in each:
                _check_weight(x)
            self._leader.post(arrays, sum(each), len(weights), is_final)
            return 0

        self._decided(post)

    def _agreed(self, tree: Any) -> Any:
        arrays = []
        for i, home in enumerate(self._homes):
            whole = self._leader.agreed(i).copy() if self._leader else None
            arrays.append(transfer.placed(whole, home, self._chunk))
        return containers.with_arrays(tree, self._numbers, arrays)

    def _replaced(self, params: Any, keeps_progress: bool) -> Any:
        """Merges on the host, and frees each leaf before its successor is placed."""
        tree = containers.tree_of(params)
        arrays, new = self._arrays(tree), []
        last_use = {id(x): i for i, x in enumerate(arrays)}
        for i, x in enumerate(arrays):
            own = transfer.fetched(x, self._chunk) if keeps_progress else None
            whole, self._homes[i] = self._leader and self._leader.merged(i, own), Home.of(x)
            if isinstance(x, jax.Array) and last_use[id(x)] == i:
                x.delete()
            new.append(transfer.placed(whole, self._homes[i], self._chunk))
        return containers.holding(params, containers.with_arrays(tree, self._numbers, new))


def _check_weight(weight: Any) -> None:
    check_real("Site.step", "weight", weight, "finite and at least 0", lambda x: 0 <= x < math.inf)


def _check(url: Any, name: Any, sync_every: Any, outer: Any, quorum: Any, grace: Any) -> None:
    if not isinstance(url, str | os.PathLike):
        raise TypeError(f"Site: url must be a folder or a URL, but it is {url!r}.")
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)):
        raise ValueError(
            f'Site: name must be 1 to 64 letters, digits, "-" or "_", but it is {name!r}.'
        )
    check_integer("Site", "sync_every", sync_every, 1)
    check_integer("Site", "quorum", quorum, 1)
    check_real("Site", "grace", grace, "a number of seconds above 0", lambda x: 0 < x < math.inf)
    if outer is not None:
        check_transformation("Site", "outer", outer)
