"""Reads a module's `__init__`, to tell what holds for every config from what holds only for the one that was built."""

import ast
import functools
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

# A number, the name of a config's field, or (operator, left, right). None where the code is too involved to follow.
Size = Any
Sizes = dict[str, Size]
# Among the sizes once `config` has come to mean another config.
REBOUND = "<rebound>"
OPERATORS = {ast.Mult: "*", ast.Add: "+", ast.Sub: "-", ast.FloorDiv: "//"}


@dataclass
class Assignment:
    """One `self.name = value`."""

    value: ast.expr
    sizes: Sizes
    scope: dict[str, Any]
    # True if it always runs, the config's flag if that alone decides, and otherwise False.
    condition: bool | str


@dataclass
class Constructor:
    assignments: dict[str, list[Assignment]] = field(default_factory=dict)
    # The attributes that every path sets.
    certain: set[str] = field(default_factory=set)
    # Sets of attributes of which the branches of an `if` set one each.
    choices: list[list[str]] = field(default_factory=list)
    # Whether it also adds members in ways that are not followed here.
    is_open: bool = False


@functools.cache
def source_of(module_name: str) -> tuple[list[str], frozenset[str]]:
    """A file's lines, and the config fields that its code overwrites."""
    text = Path(sys.modules[module_name].__file__).read_text()
    return text.split("\n"), frozenset(re.findall(r"config\.(\w+) [*+/]*= ", text))


@functools.cache
def init_of(cls: type) -> ast.FunctionDef | None:
    if not cls.__module__.startswith("transformers.") or "__init__" not in vars(cls) or cls is PreTrainedModel:
        return None
    function = cls.__init__
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    if function.__code__.co_filename != sys.modules[cls.__module__].__file__:
        return None
    lines, _ = source_of(cls.__module__)
    last = max(line for _, _, line in function.__code__.co_lines() if line)
    while last < len(lines) and lines[last].startswith(" " * 8):
        last += 1
    return ast.parse("\n".join(["if True:", *lines[function.__code__.co_firstlineno - 1 : last]])).body[0].body[0]


def size_of(node: ast.expr | None, sizes: Sizes) -> Size:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.Name() | ast.Attribute():
            text = ast.unparse(node)
            found = re.fullmatch(r"(?:self\.)?config\.(\w+(?:\.\w+)*)", text)
            return sizes.get(text, None if REBOUND in sizes else found and found[1])
        case ast.BinOp() if type(node.op) in OPERATORS:
            sides = size_of(node.left, sizes), size_of(node.right, sizes)
            return None if None in sides else (OPERATORS[type(node.op)], *sides)
        case ast.BoolOp(op=ast.Or(), values=[first, _]):
            first = size_of(first, sizes)
            return first if isinstance(first, str) or (isinstance(first, tuple) and first[0] == "or") else None
        case ast.Call(func=ast.Name(id="getattr"), args=[ast.Name(id="config"), ast.Constant(value=name), fallback]):
            fallback = size_of(fallback, sizes)
            return name if fallback is None else ("or", name, fallback)
    return None


def argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    by_name = next((keyword.value for keyword in call.keywords if keyword.arg == name), None)
    return call.args[position] if position < len(call.args) else by_name


def branches(value: ast.expr) -> Iterator[ast.expr]:
    if isinstance(value, ast.IfExp):
        yield from branches(value.body)
        yield from branches(value.orelse)
    else:
        yield value


def classes_of(value: ast.expr, scope: dict[str, Any]) -> list[type] | None:
    """The classes of module that an expression may make, or None if that cannot be told."""
    if not isinstance(value, ast.Call):
        return None
    callee = value.func.value if isinstance(value.func, ast.Subscript) else value.func
    first, *rest = re.sub(r"\._from_config$", "", ast.unparse(callee)).split(".")
    found = functools.reduce(lambda owner, name: getattr(owner, name, None), rest, scope.get(first))
    classes = list(found.values()) if type(found) is dict else [found]
    return classes if all(isinstance(it, type) and issubclass(it, nn.Module) for it in classes) else None


def read_constructor(cls: type, call: Assignment | None) -> Constructor:
    """`call` is the one expression that makes the module, whose arguments are then followed too."""
    constructor = Constructor()
    owners = [owner for owner in cls.__mro__ if init_of(owner)]
    constructor.is_open = not owners
    for owner in reversed(owners):
        init = init_of(owner)
        sizes: Sizes = {
            f"{base}.{name}": None for name in source_of(owner.__module__)[1] for base in ("config", "self.config")
        }
        if call and owner is owners[0]:
            for position, parameter in enumerate(init.args.args[1:]):
                sizes[parameter.arg] = size_of(argument(call.value, position, parameter.arg), call.sizes)
        # A subclass may pass over its parent's constructor, so only the last one is certain to run.
        certain = read_block(init.body, sizes, vars(sys.modules[owner.__module__]), True, constructor)
        constructor.certain = certain | (
            constructor.certain if "super().__init__" in ast.unparse(init.body[:2]) else set()
        )
    return constructor


def read_block(
    body: list[ast.stmt], sizes: Sizes, scope: dict[str, Any], condition: bool | str, into: Constructor
) -> set[str]:
    """Returns the attributes that every path through `body` sets."""
    certain: set[str] = set()
    for statement in body:
        targets, value = [], None
        match statement:
            case ast.Assign():
                targets, value = statement.targets, statement.value
            case ast.AnnAssign() | ast.AugAssign():
                targets, value = [statement.target], statement.value if isinstance(statement, ast.AnnAssign) else None
            case ast.Expr(
                value=ast.Call(
                    func=ast.Attribute(attr="register_buffer" | "register_parameter"),
                    args=[ast.Constant(value=name), value, *_],
                )
            ):
                targets = [ast.Attribute(ast.Name("self"), name)]
            case ast.If():
                certain |= read_if(statement, sizes, scope, condition, into)
            case ast.For() | ast.While() | ast.With() | ast.Try():
                read_block(statement.body, sizes, scope, False, into)
            case ast.Expr(value=ast.Call() as call):
                adding = r"setattr\((?!self, self.base_model_prefix)|self\.(?!post_init)\w+\("
                into.is_open |= bool(re.match(adding, ast.unparse(call)))
            case ast.Delete():
                certain -= {ast.unparse(target).removeprefix("self.") for target in statement.targets}
        for target in targets:
            for each in target.elts if isinstance(target, ast.Tuple) else [target]:
                text, own = ast.unparse(each), value if each is target else None
                if found := re.fullmatch(r"self\.(\w+)", text):
                    into.assignments.setdefault(found[1], []).append(Assignment(own, dict(sizes), scope, condition))
                    certain.add(found[1])
                if text not in ("config", "self.config"):
                    sizes[text] = size_of(own, sizes) if condition is True else None
                elif not (own and re.fullmatch(r"config|(copy\.)?deepcopy\(config\)", ast.unparse(own))):
                    sizes[REBOUND] = None
    return certain


def read_if(
    statement: ast.If, sizes: Sizes, scope: dict[str, Any], condition: bool | str, into: Constructor
) -> set[str]:
    flag = size_of(statement.test, sizes) if condition is True else None
    taken = read_block(statement.body, sizes, scope, flag if isinstance(flag, str) else False, into)
    other = read_block(statement.orelse, sizes, scope, False, into)

    def modules_in(body: list[ast.stmt]) -> set[str]:
        made = [it for it in body if isinstance(it, ast.Assign) and classes_of(it.value, scope)]
        own = [it for it in made if classes_of(it.value, scope)[0].__module__.startswith("transformers.")]
        return {ast.unparse(it.targets[0]).removeprefix("self.") for it in own}

    # A layer's kind, as in `if kind == "linear_attention": ... elif kind == "full_attention": ...`.
    second = statement.orelse[0] if len(statement.orelse) == 1 and isinstance(statement.orelse[0], ast.If) else None
    kinds = modules_in(statement.body), modules_in(second.body if second else statement.orelse)
    if condition is True and all(kinds) and not kinds[0] & kinds[1] and not (second and second.orelse):
        names = sorted(kinds[0] | kinds[1])
        if all(re.search("attn|attention|mixer|mamba|conv|mlp|moe", name) for name in names):
            into.choices.append(names)
    return taken & other
