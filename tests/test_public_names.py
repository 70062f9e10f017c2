"""public_names.txt is a promise: lines may be added, and a signature may gain optional arguments.

`python tests/test_public_names.py > tests/public_names.txt` writes it anew.
"""

import dis
import importlib
import inspect
import re
from pathlib import Path

import typer.main

from plait import cli
from plait.runtime import settings

HERE = Path(__file__).parent
REFERENCE = (HERE.parent / "docs" / "reference.md").read_text(encoding="utf-8")


class Tunable:
    def __repr__(self):
        return "..."


def pinned(parameter):
    default = parameter.default
    is_plain = default in (parameter.empty, None, ()) or type(default) in (bool, int, float, str)
    return parameter.replace(annotation=parameter.empty, default=default if is_plain else Tunable())


def signature(function):
    return str(
        inspect.Signature(list(map(pinned, inspect.signature(function).parameters.values())))
    )


def members_of(base):
    code = getattr(vars(base).get("__init__"), "__code__", None)
    steps = dis.get_instructions(code) if code else ()
    return {*vars(base), *(step.argval for step in steps if step.opname == "STORE_ATTR")}


def is_ours(value):
    return getattr(value, "__module__", "").startswith("plait")


def of_class(name, value):
    made_here = [base for base in value.__mro__ if is_ours(base)]
    bases = [base.__name__ for base in value.__mro__[1:-3] if base.__name__[0] != "_"]
    has_constructor = any({"__init__", "__new__"} & set(vars(base)) for base in made_here)
    # Only plait makes these, so their constructors are private.
    is_given = value.__name__ in ("Group", "Request", "Plan", "ShardingPlan")
    yield name + (signature(value) if has_constructor and not is_given else "")
    if issubclass(value, Exception) and bases:
        yield f"{name} is a {', '.join(bases)}"
    members = {member for base in made_here for member in members_of(base) if member[0] != "_"}
    for member in sorted(members):
        found = getattr(value, member, None)
        yield f"{name}.{member}{signature(found) if callable(found) else ''}"


def of_value(name, value):
    if inspect.ismodule(value):
        own = [key for key, each in vars(value).items() if key[0] != "_" and is_ours(each)]
        own = [key for key in own if vars(value)[key].__module__ == name]
        for member in getattr(value, "__all__", own):
            yield from of_value(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value):
        yield from of_class(name, value)
    else:
        yield name + (signature(value) if is_ours(value) else "")


def named(path):
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError:
        module, _, name = path.rpartition(".")
        return getattr(importlib.import_module(module), name)


def public_names():
    for path in re.findall(r"^::: (.*)$", REFERENCE, re.MULTILINE):
        yield from of_value(path, named(path))
    for name, command in typer.main.get_command(cli._app).commands.items():
        for option in command.params:
            if option.opts[0].startswith("-"):
                yield f"plait {name} {' '.join(option.opts + option.secondary_opts)}"
    for setting in settings.TABLE:
        yield f"{setting.variable}={getattr(settings.Settings(), setting.name)!r}"


def test_the_public_names_are_those_promised():
    assert list(public_names()) == (HERE / "public_names.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*public_names(), sep="\n")
