"""The rules of docs/architecture.md that the layer check cannot express."""

import ast
import re

from ipu_lm.tasks.catalogue import TASKS
from tests.runs import ROOT

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).replace(".__init__", ""): path
    for package in ("ipu_lm", "graphs")
    for path in (ROOT / package).rglob("*.py")
    if "emulator" not in path.parts
}
FACADES = {"ipu_lm", "ipu_lm.task_kit", "ipu_lm.testing"}


def imports_of(module):
    """Those inside functions count too."""
    found = set()
    for node in ast.walk(ast.parse(SOURCES[module].read_bytes())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                found.add(inner if inner in SOURCES or "emulator" in inner else node.module)
    return found & SOURCES.keys()


IMPORTS = {module: imports_of(module) for module in SOURCES}


def test_there_is_no_import_circle():
    left = dict(IMPORTS)
    while leaves := [module for module, used in left.items() if not used & left.keys()]:
        left = {module: used for module, used in left.items() if module not in leaves}
    assert sorted(left) == []


def test_nothing_inside_imports_a_facade():
    assert [module for module, used in IMPORTS.items() if used & FACADES] == []


def test_only_the_catalogue_and_the_public_names_know_a_tasks_folder():
    for task in TASKS:
        folder = f"ipu_lm.tasks.{task.name}"
        users = {m for m, used in IMPORTS.items() if any(u.startswith(folder) for u in used)}
        assert {m for m in users if not m.startswith(folder)} <= {
            "ipu_lm",
            "ipu_lm.tasks.catalogue",
        }


def test_shared_layers_name_no_task():
    names = "|".join(task.name for task in TASKS)
    shared = re.compile(r"ipu_lm\.(training|config|data|backends|program|core)\b")
    for module in filter(shared.match, SOURCES):
        assert not re.findall(rf"\b({names})\b", SOURCES[module].read_text("utf-8")), module


def test_every_class_says_what_it_is():
    bare = [
        f"{module}.{node.name}"
        for module, path in SOURCES.items()
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert bare == []
