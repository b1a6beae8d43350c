"""Finds the layers whose `weight` a parent's forward reads, as Mamba's does.

A quantized layer's weight holds codes in another layout, so such a layer cannot be swapped.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any

from torch import nn

# A layer's path from `self`, and the conditions on `self` under which its weight is read.
Read = tuple[str, list[CodeType]]

_SIMPLE = (ast.Name, ast.Attribute, ast.Constant, ast.Compare, ast.UnaryOp)
_SIMPLE_PARTS = (*_SIMPLE, ast.cmpop, ast.unaryop, ast.expr_context)


def _conditions(test: ast.expr) -> list[CodeType]:
    """The terms that depend on nothing but the module's attributes, as at inference."""
    is_conjunction = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)
    conditions = []
    for term in test.values if is_conjunction else [test]:  # type: ignore[attr-defined]
        if all(isinstance(node, _SIMPLE_PARTS) for node in ast.walk(term)):
            source = ast.unparse(term).replace("self.training", "False")
            conditions.append(compile(source, "<condition>", "eval"))
    return conditions


def _reads_in(node: ast.AST, conditions: list[CodeType]) -> Iterator[Read]:
    if isinstance(node, ast.Attribute) and node.attr == "device":
        return
    if isinstance(node, ast.Attribute) and node.attr == "weight":
        path = ast.unparse(node.value).replace("[", ".").replace("]", "")
        if path.startswith("self."):
            yield path.removeprefix("self."), conditions
    guarded = node.body if isinstance(node, ast.If) else []
    inner = conditions + _conditions(node.test) if isinstance(node, ast.If) else []
    for child in ast.iter_child_nodes(node):
        yield from _reads_in(child, inner if child in guarded else conditions)


@cache
def _reads_of(module_type: type) -> list[Read]:
    """Of `forward`, and of the methods that it names."""
    reads: list[Read] = []
    names = ["forward"]
    for name in names:
        for owner in module_type.__mro__:
            method: Any = vars(owner).get(name)
            if not inspect.isfunction(method) or owner.__module__.startswith("torch.nn."):
                continue
            code = inspect.unwrap(method).__code__
            names += [used for used in code.co_names if used not in names]
            try:
                source = inspect.getsource(code) if "weight" in code.co_names else ""
                reads += _reads_in(ast.parse(textwrap.dedent(source)), [])
            except (OSError, SyntaxError):
                pass  # typed at a prompt
    return reads


def _may_hold(condition: CodeType, module: nn.Module) -> bool:
    try:
        return bool(eval(condition, {"self": module}))
    except (AttributeError, NameError, RuntimeError, TypeError):
        return True


def read_by_parents(model: nn.Module) -> set[str]:
    return {
        f"{name}.{path}".removeprefix(".")
        for name, module in model.named_modules(remove_duplicate=False)
        for path, conditions in _reads_of(type(module))  # type: ignore[arg-type]
        if all(_may_hold(condition, module) for condition in conditions)
    }
