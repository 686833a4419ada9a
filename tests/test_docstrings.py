"""Each public name says what it does, takes and returns, and has an example."""

import dataclasses
import importlib
import inspect
import re
import typing

import pytest

import gradopt_jax as gx
from gradopt_jax.reports import audit, collectives, faults
from gradopt_jax.stats import records, sites, step_stats

RECORDS = [
    gx.Compressed,
    audit.Audit,
    collectives.Collective,
    faults.Fault,
    faults.Faults,
    faults.Suspect,
    records.CompressionStats,
    records.DistributedStats,
    records.GradientStats,
    sites.Round,
    sites.SiteStats,
    step_stats.Figures,
    step_stats.StepStats,
]


def listed(doc, section):
    """Returns the names that a section such as `Args:` describes, in order."""
    body = doc.partition(f"\n{section}:\n")[2].partition("\n\n")[0]
    return re.findall(r"^    \**(\w+): ", body, re.MULTILINE)


def starts_with_a_verb(doc):
    return re.match(r"(?!This |Its )[A-Z][a-z]+s\b", doc)


def shortcomings(thing):
    """Returns what the docstring of a public function or class lacks."""
    doc = inspect.getdoc(thing) or ""
    is_function = not inspect.isclass(thing)
    is_called = (
        thing is gx.Site or is_function or dataclasses.is_dataclass(thing) and thing not in RECORDS
    )
    arguments = [x for x in inspect.signature(thing).parameters if is_called and x != "self"]
    present = {
        "a verb to start with": starts_with_a_verb(doc),
        f"Args: {arguments}": listed(doc, "Args") == arguments,
        "Returns:": "\nReturns:\n" in doc or not is_function,
        "Examples: with a result": re.search(r"\nExamples:\n.*>>> .*\n    [^>.]", doc, re.DOTALL),
    }
    return [what for what, found in present.items() if not found]


@pytest.mark.parametrize("name", ["gradopt_jax", "gradopt_jax.plot", "gradopt_jax.nnx"])
def test_exported_names_have_arguments_a_result_and_an_example(name):
    if name.endswith("nnx"):
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    module = importlib.import_module(name)
    exported = {x: getattr(module, x) for x in module.__all__}
    found = {x: shortcomings(thing) for x, thing in exported.items() if callable(thing)}
    assert {x: lacks for x, lacks in found.items() if lacks} == {}


@pytest.mark.parametrize("method", [gx.Codec.encode, gx.Codec.decode])
def test_the_codec_protocol_is_documented_like_an_exported_function(method):
    assert shortcomings(method) == []


@pytest.mark.parametrize("record", RECORDS)
def test_records_describe_each_field(record):
    doc = inspect.getdoc(record)
    assert starts_with_a_verb(doc)
    assert listed(doc, "Attributes") == list(typing.get_type_hints(record))
