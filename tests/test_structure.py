"""Rules about the source's shape that import-linter has no contract for."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = "accel", "mpa", "ddp", "rdmap"
# These are the standard library's and scapy's.
FOREIGN = {"_asdict", "_exit", "_make", "_replace", "_is_owned", "_read_block", "_SubParsersAction"}


def sources():
    own = [path for path in ROOT.glob("iwarp/**/*.py") if path.parts[-2] not in LAYERS]
    for path in [*own, *(path for layer in LAYERS for path in (ROOT / layer).glob("*.py"))]:
        parts = path.relative_to(ROOT).with_suffix("").parts
        name = ".".join(("iwarp", *parts[parts[0] == "iwarp" :])).removesuffix(".__init__")
        yield name, ast.parse(path.read_text())


MODULES = dict(sources())


def imports(tree):
    """Those under TYPE_CHECKING and inside functions count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            for each in node.names:
                inner = f"{node.module}.{each.name}"
                yield inner if inner in MODULES and node.module != "iwarp" else node.module


def borrowed_names(tree):
    """Private attributes of other objects that the module does not itself define."""
    defined, used = set(FOREIGN), set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(value=ast.Name(id="self" | "cls"), ctx=ast.Store()):
                defined.add(node.attr)
            case ast.Attribute(value=ast.Name(id="self" | "cls")):
                pass
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.ImportFrom(module=module, names=names):
                used.update(each.name for each in names if f"{module}.{each.name}" not in MODULES)
    return {name for name in used - defined if name.startswith("_") and not name.endswith("__")}


def test_imports_make_no_circle():
    graph = {name: set(imports(tree)) & MODULES.keys() for name, tree in MODULES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("iwarp.mpa") < order.index("iwarp") < order.index("iwarp._cli")


def test_only_the_commands_import_the_top_package():
    users = {name for name, tree in MODULES.items() if "iwarp" in imports(tree)}
    assert {name.split(".")[1] for name in users} == {"_cli"}


def test_no_module_uses_anothers_private_names():
    found = {name: borrowed_names(tree) for name, tree in MODULES.items()}
    assert {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize("code", ["link.machine._holding", "from iwarp.ddp._stags import _QUAR"])
def test_a_borrowed_name_would_be_found(code):
    assert borrowed_names(ast.parse(code))
