"""Which calls of `min` and `max` keep one winner at a tie, as far as the text of a function shows."""

import ast

_NAMES = ("min", "max", "kg.min", "kg.max")


def rules_at_ties(function: ast.FunctionDef) -> dict[ast.Call, str]:
    """For each call, "first" if it is a running extreme, "halves" if it is none, and otherwise "unsure"."""
    parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
    is_kernel = "kernel" in ast.unparse(function.decorator_list[0])

    def rule(call: ast.Call) -> str:
        parent = loop = parents[call]
        while not isinstance(loop, ast.For | ast.While | ast.FunctionDef | ast.Lambda):
            loop = parents[loop]
        if isinstance(parent, ast.BinOp) or (
            loop is function and is_kernel
        ):  # A func may be called in a loop.
            return "halves"
        match parent:
            case ast.Assign([ast.Name(name)]) if (
                isinstance(loop, ast.For | ast.While) and parent in loop.body
            ):
                writes = [n for n in ast.walk(loop) if isinstance(n, ast.Name) and n.id == name]
                others = [parents[n] for n in writes if type(n.ctx) is ast.Store and parents[n] is not parent]
                if not others and name in map(ast.unparse, call.args):
                    return "first"
                if others and all(isinstance(other, ast.AugAssign) for other in others):
                    return "halves"
        return "unsure"

    calls = [node for node in parents if isinstance(node, ast.Call) and ast.unparse(node.func) in _NAMES]
    return {call: rule(call) for call in calls}
