"""The tables that the scripts print, one in each module, and how a script chooses among them."""

import argparse
import ast
import os
import runpy
import sys
from pathlib import Path

_HERE = Path(__file__).parent


def main(question: str | None, modules: dict[str, str]) -> None:
    """Runs the table that the first argument names. `modules` has each table's module."""

    def summary(module: str) -> str:
        source = ast.parse((_HERE / f"{module}.py").read_text(encoding="utf-8"))
        return (ast.get_docstring(source) or "").splitlines()[0]

    parser = argparse.ArgumentParser(
        description=question,
        epilog="tables:\n" + "\n".join(f"  {name:<13}{summary(x)}" for name, x in modules.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("table", choices=modules, help="put --help after it for its options")
    name = parser.parse_args(sys.argv[1:2] or ["--help"]).table
    # A table starts itself again in other processes, which have to find its imports too.
    paths = str(_HERE.parent), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    del sys.argv[1]
    runpy.run_path(str(_HERE / f"{modules[name]}.py"), run_name="__main__")
