"""Shows each change to the public names. `python -m tests.test_public_api` rewrites the list."""

import ast
import dataclasses
import enum
import importlib
import inspect
import pkgutil
import textwrap
from pathlib import Path

import iwarp
from iwarp import _cli
from iwarp._endpoint.options import Options, SetupOptions

# Only the library makes these, so their constructors are no promise.
HANDED_OUT = {"Batch", "Listener", "MemoryRegion", "Request", "Server"}
PINNED = Path(__file__).with_name("public_api.txt")


def modules():
    found = pkgutil.walk_packages(iwarp.__path__, "iwarp.")
    names = sorted(each.name for each in found if "._" not in each.name)
    return [iwarp, *map(importlib.import_module, names)]


def signature(function):
    def steady(default):
        return sorted(map(str, default)) if isinstance(default, frozenset) else default

    parameters = [
        each.replace(annotation=each.empty, default=steady(each.default))
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("self", "cls")
    ]
    return str(inspect.Signature(parameters))


def is_ours(thing):
    return thing.__module__.partition(".")[0] == "iwarp"


def attributes_set_by(function):
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def members(kind):
    if issubclass(kind, enum.Enum):
        return {each.name: f" = {each.value!r}" for each in kind}
    if hasattr(kind, "fields_desc"):  # a scapy layer
        return {field.name: "" for field in kind.fields_desc}
    found = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        found |= dict.fromkeys(inspect.get_annotations(base), "")
        init = vars(base).get("__init__")
        if inspect.isfunction(init) and not init.__code__.co_filename.startswith("<"):
            found |= dict.fromkeys(attributes_set_by(init), "")
        for name, value in vars(base).items():
            value = getattr(value, "__func__", value)
            awaited = " awaited" * inspect.iscoroutinefunction(value)
            found[name] = signature(value) + awaited if inspect.isfunction(value) else ""
    if dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
        found["__init__"] = signature(kind)
    if kind.__name__ in HANDED_OUT:
        del found["__init__"]
    special = ["init", "enter", "aenter", "iter", "aiter", "len", "getitem"]
    return {
        name: text
        for name, text in sorted(found.items())
        if not name.startswith("_") or (name.strip("_") in special and name.endswith("__"))
    }


def describe():
    seen = {}
    for module in modules():
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if callable(thing) and seen.setdefault(thing, path) != path:
                yield f"{path} is {seen[thing]}"
            elif inspect.isclass(thing):
                bases = [each.__name__ for each in thing.__mro__[1:-1]]
                yield path + f" < {' '.join(bases)}" * issubclass(thing, Exception)
                yield from (f"    {member}{text}" for member, text in members(thing).items())
            else:
                yield path + (signature(thing) if callable(thing) else "")
    yield "set-up options: " + " ".join(sorted(SetupOptions.__optional_keys__))
    fixed = Options.__optional_keys__ - SetupOptions.__optional_keys__
    yield "other options: " + " ".join(sorted(fixed))
    for name, parser in _cli.make_parser()._subparsers._group_actions[0].choices.items():
        yield f"iwarp {name}: " + " ".join(sorted(parser._option_string_actions))


def test_the_public_names_and_signatures_are_as_pinned():
    assert list(describe()) == PINNED.read_text().splitlines()


def undocumented(path, thing):
    if not thing.__doc__ or thing.__doc__.startswith(f"{thing.__name__}("):  # a dataclass's own
        yield path
    for name in dir(thing) if inspect.isclass(thing) else ():
        member = inspect.getattr_static(thing, name, None)
        member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if name[0] != "_" and inspect.isfunction(member) and is_ours(member):
            yield from undocumented(f"{path}.{name}", member)


def test_every_public_class_function_method_and_property_has_a_docstring():
    things = {f"{m.__name__}.{name}": getattr(m, name) for m in modules() for name in m.__all__}
    # A scapy layer's methods are scapy's interface.
    things = {p: t for p, t in things.items() if callable(t) and not hasattr(t, "fields_desc")}
    assert [found for each in things.items() for found in undocumented(*each)] == []


def test_the_reference_has_a_page_for_each_public_module():
    pages = PINNED.parents[1].glob("docs/reference/iwarp*.rst")
    assert sorted(page.stem for page in pages) == [module.__name__ for module in modules()]


if __name__ == "__main__":
    PINNED.write_text("\n".join(describe()) + "\n")
