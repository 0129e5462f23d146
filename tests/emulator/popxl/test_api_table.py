"""Holds the emulator's names and signatures against the table taken from the SDK's source."""

import inspect
import json
from pathlib import Path

import pytest

from ipu_lm.emulator import popxl
from ipu_lm.emulator.unsupported import NotEmulatedError

DOCS = Path(__file__).parents[3] / "docs" / "emulator.md"


@pytest.fixture(scope="module")
def table(sdk_tables):
    return json.loads((sdk_tables / "popxl-api.json").read_text())["symbols"]


def find(name, table):
    """Return the emulator's object, or None if the emulator says that it lacks it."""
    parent_name, _, last = name.rpartition(".")
    if not parent_name:
        return popxl
    parent = find(parent_name, table)
    if parent is None:
        return None
    if inspect.isclass(parent) and not hasattr(parent, last):
        if last in ("ir_", "weights_to_host_on_exit", "shape", "dtype", "meta_shape"):
            return parent  # Set by the constructor.
        parent = object.__new__(parent)
    try:
        return getattr(parent, last)
    except NotEmulatedError:
        return None


def test_signatures_match(table):
    compared = 0
    for name, entry in table.items():
        found = find(name, table)
        if found is None or entry["kind"] not in ("function", "method", "class"):
            continue
        function = found.__init__ if entry["kind"] == "class" else found
        if not (inspect.isfunction(function) or inspect.ismethod(function)) or "Type" in name:
            continue  # Constructors of exceptions and enums come from Python.
        ours = [
            (p.name, p.kind.name.lower(), p.default is not p.empty)
            for p in inspect.signature(function).parameters.values()
            if p.name != "self"
        ]
        assert ours == [(p["name"], p["kind"], p["has_default"]) for p in entry["params"]], name
        compared += 1
    assert compared > 350


def test_properties_are_not_methods(table):
    for name, entry in table.items():
        if entry["kind"] == "property":
            assert not inspect.isroutine(find(name, table)), name


@pytest.mark.parametrize(
    "name",
    ["popxl", "popxl.ops", "popxl.ops.collectives", "popxl.ops.var_updates", "popxl.transforms"],
)
def test_no_function_or_class_is_invented(table, name):
    module = find(name, table)
    for attribute, value in vars(module).items():
        is_api = inspect.isfunction(value) or inspect.isclass(value)
        if is_api and value.__module__.startswith(module.__name__) and attribute[0] != "_":
            assert f"{name}.{attribute}" in table


def test_no_member_is_invented(table):
    for name, entry in table.items():
        found = find(name, table)
        if entry["kind"] == "class" and found is not None:
            members = [member for member in vars(found) if not member.startswith("_")]
            assert [m for m in members if f"{name}.{m}" not in table] == []


def test_the_docs_name_every_missing_operation(table):
    text = DOCS.read_text()
    missing = [
        name.rpartition(".")[2]
        for name, entry in table.items()
        if name.startswith("popxl.ops.") and entry["kind"] == "function" and not find(name, table)
    ]
    assert missing
    assert [name for name in missing if f"`{name}`" not in text] == []
