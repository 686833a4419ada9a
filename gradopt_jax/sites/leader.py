"""What the training thread of a site's process 0 decides and remembers.

Its *anchor* is what the site's parameters would be with no progress since the last post. A post is
the distance from there. When a round arrives, the anchor moves to the agreed parameters, and the
site's own move as far. So a site keeps what it has learnt meanwhile.
"""

import enum
import time
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

from gradopt_jax.codecs.identity import Identity
from gradopt_jax.codecs.trees import Leaf, ResolvedRule
from gradopt_jax.sites import settings
from gradopt_jax.sites.agreed import Agreed, on_cpu
from gradopt_jax.sites.member import Terms
from gradopt_jax.sites.pieces import Pieces
from gradopt_jax.sites.store import Store
from gradopt_jax.sites.worker import Progress, View, Worker
from gradopt_jax.sync.feedback.setting import Setting

_MIN_SIZE = 1024
_WAIT_SECONDS = 0.002


class Order(enum.IntFlag):
    """What all processes of a site do at one step."""

    NOTHING = 0
    MERGE = enum.auto()
    RESET = enum.auto()
    """The site's progress was left out, so it starts again from the agreed parameters."""
    POST = enum.auto()


class Leader:
    """Joins a run with the arrays of `params`, a pytree in NumPy, whose leaves have these paths."""

    def __init__(
        self,
        url: Any,
        name: str,
        params: Any,
        paths: Sequence[str],
        terms: Terms,
        rule: ResolvedRule,
        feedback: Setting,
        outer: optax.GradientTransformation,
    ) -> None:
        arrays, leaves, store = jax.tree.leaves(params), [], Store(url)
        for path, x in zip(paths, arrays, strict=True):
            if np.isnan(x).any():
                raise ValueError(f'"{path}" has a NaN. Start a site with sound parameters.')
            like = jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype))
            codec = rule(path, like.update(dtype=np.float32)) if x.size >= _MIN_SIZE else Identity()
            leaves.append(Leaf(path, like, codec))
        with on_cpu():
            model = Agreed(params, outer, Pieces(leaves, feedback, zlib.crc32(name.encode()) >> 1))
            given, described = model.digest, settings.described(leaves, outer, model.outer_state)
            self.worker = Worker(store, name, terms, model, described)
        self.has_loaded, self.waited = model.digest != given, 0.0
        self._name, self._dtypes, self._posts = name, [x.dtype for x in arrays], 0
        self._merged = self.worker.view
        self._anchor = [self.agreed(i) for i in range(len(arrays))]

    def agreed(self, i: int) -> np.ndarray:
        """Returns a leaf as of the last merge. It must not be written to."""
        return self._merged.params[i].astype(self._dtypes[i], copy=False)

    def order(self, is_due: bool) -> Order:
        """Decides what a step does. If its next post `is_due`, it may wait for a quorum."""
        if is_due and self._is_held_up(self._view()):
            why = "for a quorum. Start the other sites, or restart this one with a lower quorum"
            self._wait(lambda view: not self._is_held_up(view), why)
        view, merged = self._view(), self._merged
        if view.outcomes < self._posts:
            return Order.NOTHING
        if self._has_lost_progress(view):
            return Order.RESET
        order = Order.POST if is_due else Order.NOTHING
        is_new = view.outcomes > merged.outcomes or view.params is not merged.params
        return order | Order.MERGE if is_new else order

    def merged(self, i: int, own: np.ndarray | None) -> np.ndarray:
        """Moves a leaf's anchor, and returns the site's `own` leaf moved as far, or else reset."""
        old, new = self._anchor[i], self.agreed(i)
        self._anchor[i] = new
        if own is None:
            return new.copy()
        wide = own.astype(np.promote_types(own.dtype, np.float32), copy=False)
        # A mask's infinite entries stay as they are.
        is_finite = np.isfinite(old)
        np.subtract(wide, old, out=wide, where=is_finite)
        np.add(wide, new, out=wide, where=is_finite)
        return wide.astype(own.dtype, copy=False)

    def post(self, params: list[Any], weight: float, steps: int, is_final: bool) -> None:
        start, self._anchor, self._posts = self._anchor, params, self._posts + 1
        self.worker.post(Progress(start, params, weight, steps, is_final))

    def finish(self) -> None:
        """Waits until all posts have counted, and up to `grace` for other sites that are ending."""
        deadline, store = time.monotonic() + self.worker.terms.grace, self.worker.store

        def is_over(view: View) -> bool:
            is_settled = view.outcomes == self._posts
            if is_settled and store.fault and time.monotonic() > deadline:
                return True
            store.check_reach(self.worker.terms.patience)
            return is_settled and view.is_idle and (view.is_alone or time.monotonic() > deadline)

        self._wait(is_over)
        self._has_lost_progress(self._view())
        self.worker.stop()

    def _has_lost_progress(self, view: View) -> bool:
        """Takes `view` as the one to merge, and warns if a post that it settles was left out."""
        is_lost, self._merged = view.outcomes > self._merged.outcomes and bool(view.fault), view
        if is_lost:
            warnings.warn(
                f'Site "{self._name}": its progress was left out as {view.fault}, so it goes on '
                "from the agreed parameters. If that recurs, give it a fresh optimizer state.",
                stacklevel=1,
            )
        return is_lost

    def _is_held_up(self, view: View) -> bool:
        answers = self.worker.store.has_answered_within(self.worker.terms.grace)
        return view.outcomes < self._posts and view.lacks_quorum and answers

    def _view(self) -> View:
        if self.worker.error:
            raise self.worker.error
        return self.worker.view

    def _wait(self, is_over: Callable[[View], bool], why: str | None = None) -> None:
        start = time.monotonic()
        try:
            while not is_over(self._view()):
                time.sleep(_WAIT_SECONDS)
                if why and time.monotonic() - start > self.worker.terms.patience:
                    warnings.warn(f'Site "{self._name}" is still waiting {why}.', stacklevel=1)
                    why = None
        finally:
            self.waited += time.monotonic() - start
