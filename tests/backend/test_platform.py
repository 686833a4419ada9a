"""Only `backend` asks which device it is on, and each thing that it does about that is missed."""

import ast
import re
from pathlib import Path

from tables import workarounds

import gradopt_jax

PACKAGE = Path(gradopt_jax.__file__).parent
ASKS = re.compile(r"\b(is_[cgt]pu|device_kind|platform_dependent|default_backend)\(")
# These change a result or a count, so a test holds them, and not the table of workarounds.
TESTED = {
    "collectives.by_operand_size": (
        "test_the_statistics_follow_what_the_backend_does_to_narrow_types"
    ),
    "host.check_room": "test_a_gpus_limit_on_pinned_memory_is_named_by_init",
    "host.is_remote": "test_the_device_holds_only_chunks_of_the_state",
    "rounding.rounded": "test_the_compiler_keeps_the_rounding_that_the_residual_needs",
    "sums.row_faults": "test_a_nan_anywhere_in_a_block_reaches_the_output",
}
# These ask only in order to reach one of the table's rows.
LEAD_TO = {
    "kronecker.times": "kronecker._factored",
    "ordering.cut": "ordering.hidden",
    "rows.RowLayout": "slices.pays",
}


def test_only_the_backend_asks_for_the_platform():
    outside = [x for x in PACKAGE.rglob("*.py") if x.parent.name not in ("backend", "demo")]
    assert len(outside) > 100
    assert [x.name for x in outside if ASKS.search(x.read_text(encoding="utf-8"))] == []


def test_each_function_that_asks_has_a_test_or_a_row_that_fails_without_it():
    asking = set()
    for path in set((PACKAGE / "backend").glob("*.py")) - {PACKAGE / "backend/platform.py"}:
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if hasattr(node, "name") and ASKS.search(ast.unparse(node)):
                asking.add(f"{path.stem}.{node.name}")
    rows = {row.name for row in workarounds.ROWS}
    assert rows == set(workarounds.PLAIN_FORMS) and set(LEAD_TO.values()) <= rows
    assert asking - rows == {*TESTED, *LEAD_TO}

    tests = "".join(x.read_text(encoding="utf-8") for x in Path(__file__).parents[1].rglob("*.py"))
    assert [name for name in TESTED.values() if f"def {name}(" not in tests] == []
