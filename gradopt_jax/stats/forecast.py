"""What `forecast` returns."""

import dataclasses
import html

from gradopt_jax.stats import display

# A recipe pays if dense training takes this many times as long.
_PAYS = 1.1
# These recipes send 4 bits or more. The others have cost some models loss.
_CLOSE_TO_DENSE = "4 bits", "FSDP"
_LEGEND = """\
A device holds its parameters, gradient and AdamW's state. Activations come on top.
In the calls, tx is your optimizer, and param_specs has the parameters' PartitionSpecs.
stacked(path) is 1 for a stack of layers and else 0, where a path is a string such as "layers/up".
muon is optax.contrib.muon(...). It skips stacks, unless muon_weight_dimension_numbers names them.
A diloco call is the new tx. "data" numbers the hosts, and param_specs shard along a second axis:
  state, copies = tx.init(params), gx.stack_replicas(params, "data")
  losses, copies, state = jax.jit(gx.value_and_update(loss_fn, tx, "data"))(copies, state, batch)"""


@dataclasses.dataclass(frozen=True)
class Estimate:
    """Holds what one way to train is expected to cost.

    Attributes:
        name: The recipe, as the manual names it.
        call: The code to paste.
        host_bytes_sent: What one host sends to the others in a step. A rare sync is spread out.
        memory_bytes: A device's parameters, gradient and state under AdamW. Activations and a
            sync's temporaries come on top.
        work_seconds: The time of a step on an infinitely fast link.
        hidden_seconds: For so long, the link can be busy beside that work.
        link_share: The share of the link's speed that its collectives reach.
        gbit: The link's speed.
    """

    name: str
    call: str
    host_bytes_sent: int
    memory_bytes: int
    work_seconds: float
    hidden_seconds: float
    link_share: float
    gbit: float

    @property
    def seconds(self) -> float:
        """The time of a step."""
        return self.seconds_at(self.gbit)

    def seconds_at(self, gbit: float) -> float:
        """Returns the time of a step on a link of another speed."""
        sending = 8 * self.host_bytes_sent / (gbit * 1e9 * self.link_share)
        return self.work_seconds + max(sending - self.hidden_seconds, 0)


@dataclasses.dataclass(frozen=True)
class Forecast:
    """Holds the result of `forecast`. Print its `summary()`, or draw it with `plot.step_time`.

    Attributes:
        table: An `Estimate` for dense training, and then one for each recipe.
        setting: The model and the cluster, in words.
        device_bytes: The memory of one device.
        remarks: What the rows take for granted on this cluster, in words.
    """

    table: tuple[Estimate, ...]
    setting: str
    device_bytes: float
    remarks: tuple[str, ...] = ()

    @property
    def pays(self) -> bool:
        """Whether a recipe that fits a device is at least a tenth faster than dense training."""
        return bool(self._paying())

    def _fitting(self) -> list[Estimate]:
        """Returns the recipes that fit a device, or all if none does."""
        recipes = list(self.table[1:])
        return [x for x in recipes if x.memory_bytes <= self.device_bytes] or recipes

    def _paying(self) -> list[Estimate]:
        return [x for x in self._fitting() if self.table[0].seconds >= _PAYS * x.seconds]

    def _verdict(self) -> str:
        dense, paying = self.table[0], self._paying()
        if not dense.host_bytes_sent:
            return "Compression will not pay: on one host, nothing crosses a slow link."
        if not paying and dense.memory_bytes > self.device_bytes:
            return (
                "Compression will not pay beside the dense row, but that does not fit. Plain FSDP "
                "sends more, so time it with gx.tune."
            )
        if not paying:
            return (
                "Compression will not pay: the link is not the bottleneck, and no recipe makes "
                "a step a tenth faster."
            )
        first, fastest = paying[0], min(x.seconds for x in paying)
        speed = dense.seconds / first.seconds
        verdict = f"With {first.name}, a step runs at {speed:.1f}x the speed of a dense one."
        if first.name not in _CLOSE_TO_DENSE:
            return f"{verdict} That may cost loss: check it on your model."
        if first.seconds < _PAYS * fastest:
            return f"{verdict} Fewer bytes would gain little more."
        return f"{verdict} The later rows send less, but may cost loss: check them on your model."

    def _notes(self) -> list[str]:
        notes = [self.setting, self._verdict()]
        if too_large := [x.name for x in self.table if x.memory_bytes > self.device_bytes]:
            notes.append(
                f"These do not fit a device of {display.human_bytes(self.device_bytes)}: "
                f"{', '.join(too_large)}. gx.value_and_update with gx.chunked holds less."
            )
        return [*notes, *self.remarks]

    def _cells(self) -> list[list[str]]:
        rows = [["recipe", "a host sends", "a step", "speed", "a device holds"]]
        for x in self.table:
            sent, held = map(display.human_bytes, (x.host_bytes_sent, x.memory_bytes))
            speed = f"{self.table[0].seconds / x.seconds:.1f}x"
            rows.append([x.name, sent, display.number("step_ms", 1000.0 * x.seconds), speed, held])
        return rows

    def summary(self) -> str:
        """Returns the verdict, the table and the calls as lines of text."""
        calls = display.text_table([(x.name, x.call) for x in self.table])
        table = display.text_table(self._cells())
        return "\n\n".join(["\n".join(self._notes()), table, calls, _LEGEND])

    def _repr_html_(self) -> str:
        calls = ["call", *(x.call for x in self.table)]
        cells = [[*row, call] for row, call in zip(self._cells(), calls, strict=True)]
        words = "".join(f"<p>{html.escape(x)}</p>" for x in self._notes())
        return words + display.html_table(cells) + f"<pre>{html.escape(_LEGEND)}</pre>"
