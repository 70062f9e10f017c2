"""public_names.txt pins the names that the manual shows, so that none changes by accident.

`python tests/test_public_names.py > tests/public_names.txt` writes it anew.
"""

import ast
import dis
import importlib
import inspect
import itertools
import re
from pathlib import Path

import typer.main

import plait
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


def dotted(line):
    return re.split("[( =]", line)[0]


def public_names():
    for path, options in re.findall(r"^::: (.*)\n((?: .*\n)*)", REFERENCE, re.MULTILINE):
        hidden = re.findall(r'"!(.*?)"', options)
        for line in of_value(path, named(path)):
            if not any(re.search(pattern, dotted(line).split(".")[-1]) for pattern in hidden):
                yield line
    for name, command in typer.main.get_command(cli._app()).commands.items():
        for option in command.params:
            if option.opts[0].startswith("-"):
                yield f"plait {name} {' '.join(option.opts + option.secondary_opts)}"
    for setting in settings.TABLE:
        yield f"{setting.variable}={getattr(settings.Settings(), setting.name)!r}"


def test_the_public_names_are_those_promised():
    assert list(public_names()) == (HERE / "public_names.txt").read_text().splitlines()


def described_in_the_source():
    """The pairs (class, name) that have a docstring, for the reference to print."""
    for path in Path(plait.__file__).parent.rglob("*.py"):
        module = ast.parse(path.read_text(encoding="utf-8"))
        for scope in [module, *(node for node in module.body if isinstance(node, ast.ClassDef))]:
            owner = getattr(scope, "name", "")
            for node, after in itertools.pairwise([*scope.body, None]):
                if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
                    yield owner, node.name
                elif isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(after, ast.Expr):
                    target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                    yield owner, ast.unparse(target)


def test_the_manual_says_what_each_public_name_is():
    guides = (HERE.parent / "docs").glob("*.md")
    text = "\n".join(page.read_text(encoding="utf-8") for page in guides)
    words = set(re.findall(r"-*\w[\w-]*", " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.S))))
    described = set(described_in_the_source())

    def is_shown(line):
        if line.startswith("plait "):  # any spelling of an option
            return not words.isdisjoint(line.split()[2:])
        *_, owner, name = ["", *dotted(line).split(".")]
        return name in words or (owner if owner[:1].isupper() else "", name) in described

    assert [line for line in public_names() if not is_shown(line)] == []


if __name__ == "__main__":
    print(*public_names(), sep="\n")
