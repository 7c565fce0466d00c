"""Reads the source of an Env or an agent loop, to find one that can never give a reward.

No trial could show this, since a real reward may be rare. So the test is one-sided: any value that
cannot be read off the source, such as a variable or a helper's result, may be a reward.
"""

import ast
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from open_rl.envs.env import Env, Tool

_LITERALS = (ast.Constant, ast.JoinedStr, ast.List, ast.Tuple, ast.Dict, ast.ListComp)
_PLAIN_VALUES = (*_LITERALS, ast.Compare, ast.BinOp)
_PLAIN_TYPES = ("str", "int", "float", "bool", "list", "dict", "None")


def why_env_never_rewards(env: Env, tools: Iterable[Callable[..., Any] | Tool]) -> str | None:
    """Return the cause, or None if it may give a reward. `tools` are all that it has by `reset`."""
    if _always_returns(env.final_reward, _is_none):
        return "its `final_reward` always returns None, which voids an episode's reward"
    if not (
        _always_returns(env.final_reward, _is_zero)
        and _always_returns(env.step, _is_bare_feedback)
        and all(_is_plain_tool(t.function if isinstance(t, Tool) else t) for t in tools)
        and not _may_offer_other_tools(env)
    ):
        return None
    step, final = (_is_inherited(env, name) for name in ("step", "final_reward"))
    causes = (
        "it has no `step`" if step else "its `step` returns no Feedback with a reward",
        "it has no `final_reward`" if final else "its `final_reward` is always 0",
    )
    return f"{', '.join(causes)}, and no tool returns a Feedback with a reward"


def why_loop_never_rewards(function: Callable[..., Any]) -> str | None:
    def lacks_reward(value: ast.expr) -> bool:
        if isinstance(value, ast.Dict):
            return all(isinstance(k, ast.Constant) and k.value != "reward" for k in value.keys)
        if isinstance(value, ast.Call) and ast.unparse(value.func) == "dict":
            return not value.args and all(k.arg not in ("reward", None) for k in value.keywords)
        return _is_none(value)

    return "it never returns the key `reward`" if _always_returns(function, lacks_reward) else None


def _is_inherited(env: Env, name: str) -> bool:
    return getattr(getattr(env, name), "__func__", None) is getattr(Env, name)


def _definition(function: Any) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    try:  # Given a function, `inspect` would look past a decorator, which may add a reward.
        source = inspect.getsource(function.__code__)
        node = ast.parse(f"if True:\n{source}" if source[0].isspace() else source).body[0]
    except (AttributeError, OSError, SyntaxError):
        return None
    node = node.body[0] if isinstance(node, ast.If) else node
    is_it = getattr(node, "name", None) == function.__code__.co_name
    return node if is_it and isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else None


def _always_returns(function: Any, test: Callable[[ast.expr], bool]) -> bool:
    def holds(value: ast.expr | None) -> bool:
        if isinstance(value, ast.IfExp):
            return holds(value.body) and holds(value.orelse)
        return value is None or test(value)

    if (definition := _definition(function)) is None:
        return False
    return all(holds(node.value) for node in ast.walk(definition) if isinstance(node, ast.Return))


def _is_none(value: ast.expr) -> bool:
    return isinstance(value, ast.Constant) and value.value is None


def _is_zero(value: ast.expr) -> bool:
    return isinstance(value, ast.Constant) and not value.value


def _feedback_rewards(node: ast.AST) -> bool | None:
    """Return whether a call of Feedback may set a reward, or None for any other node."""
    if not (isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] == "Feedback"):
        return None
    given = [*node.args[1:2], *(k.value for k in node.keywords if k.arg in ("reward", None))]
    return any(isinstance(a, ast.Starred) for a in node.args) or not all(map(_is_zero, given))


def _is_bare_feedback(value: ast.expr) -> bool:
    return _feedback_rewards(value) is False


def _builds_a_reward(function: Any) -> bool:
    """Look in the function, and in the global functions that it names."""
    named = map(function.__globals__.get, function.__code__.co_names)
    definitions = filter(None, map(_definition, [function, *filter(inspect.isfunction, named)]))
    return any(_feedback_rewards(node) for tree in definitions for node in ast.walk(tree))


def _is_plain_tool(tool: Any) -> bool:
    definition = _definition(tool)
    declared = ast.unparse(definition.returns) if definition and definition.returns else ""
    if declared.partition("[")[0] in _PLAIN_TYPES:
        return not _builds_a_reward(tool)
    return _always_returns(tool, lambda v: isinstance(v, _PLAIN_VALUES) or _is_bare_feedback(v))


def _may_offer_other_tools(env: Env) -> bool:
    """An Env that chooses its tools in each episode may have one with a reward for another row."""
    if "tools" not in vars(env) and isinstance(type(env).tools, list | tuple):
        return False
    members = (member for cls in type(env).__mro__ for member in vars(cls).values())
    functions = (member.fget if isinstance(member, property) else member for member in members)
    return any(map(_builds_a_reward, filter(inspect.isfunction, functions)))
