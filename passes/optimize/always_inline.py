"""The functions that must be inlined whatever that costs, so that no kernel's meaning depends on the inliner.

What remains a function may read the arrays that the kernel does not write, and add to those that it touches
in no other way. So no call orders any accesses, and an adjoint can repeat every call.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, producer, walk
from kerngrad.dialects.locations import UNKNOWN
from kerngrad.dialects.types import info, is_float, shape_of
from kerngrad.passes.analysis.graph import Graph
from kerngrad.passes.legalize.updates import carriers, shared_accesses

_REPORTING = k.ReportOp, k.SingularOp, k.AccessOp
"""The ops that may show the user their location while the kernel runs."""


def always_inlined(func: k.FuncOp) -> set[k.FunctionOp]:
    """Some functions of a kernel that cannot stay. Once these are inlined, there may be more."""
    functions, body = k.functions_in(func.block), list(walk(func.block))
    if not functions or any(type(op) is k.FactorsOp for op in body):
        return set(functions)  # `differentiate-factors` expands all that depends on a decomposition.
    if found := set(_by_contents(func, body)):
        return found
    crossing = {*_indices(func, body), *_sizes(func, body), *_bits(body), *_updates(func, body)}
    return {
        function
        for function in functions
        if not crossing.isdisjoint(
            [*function.block.args, *(x for call in function.calls for x in call.outputs)]
        )
    }


def _by_contents(func: k.FuncOp, body: Sequence[Op]) -> Iterator[k.FunctionOp]:
    """The functions that are dead, that take or give a tensor, or that hold what only the kernel may."""
    group, arguments = func.alias_groups(), set[Value](func.block.args)
    accesses = [op for op in body if isinstance(op, k.AccessOp)]
    written = {group[op.array] for op in accesses if op.EFFECTS.writes}
    loaded = [array for op in body if type(op) is k.CustomOp for array in _read_by_rules(op)]
    not_summed = {group[op.array] for op in accesses if type(op) is not k.AccumulateOp}
    not_summed.update(group[array] for array in loaded)
    # `expand-gradients` looks for the rules and the singular points of a gradient in one body.
    differentiated = {inner for op in body if type(op) is k.GradientOp for inner in op.contents()}

    def is_misplaced(op: Op) -> bool:
        if isinstance(op, _REPORTING) and op.location == UNKNOWN and func.location != UNKNOWN:
            return True  # It is a built-in's, and only the call has a line of the user's.
        if type(op) is k.CustomOp and any(group[array] in written for array in _read_by_rules(op)):
            return True
        if isinstance(op, k.AccessOp):
            touched = {k.LoadOp: written, k.AccumulateOp: not_summed}.get(type(op))
            return touched is None or group[op.array] in touched
        return type(op) in (k.CustomOp, k.SingularOp) and op in differentiated

    def is_global(value: Value) -> bool:
        return value in arguments or type(producer(value)) in (k.ConstantOp, k.FunctionOp)

    for function in k.functions_in(func.block):
        own, inside = function.defined(), list(walk(function.block))
        is_closed = all(value in own or is_global(value) for op in inside for value in op.inputs)
        has_tensors = any(shape_of(x.type) for x in (*function.block.args, *k.yielded(function.block)))
        if not function.calls or not is_closed or has_tensors or any(map(is_misplaced, inside)):
            yield function


def _read_by_rules(op: k.CustomOp) -> list[Value]:
    rules = filter(None, map(op.rule, k.RULE_KINDS))
    return [array for rule in rules for array in op.loads(rule).values()]


# Each of these gives the values that some pass follows within one body, and which so cannot cross a call.


def _flow(body: Sequence[Op], operands: Callable[[Op], Iterable[Value]]) -> Graph:
    """The flow of values through branches, loops and calls, and from the `operands` of other ops."""
    graph = Graph()
    for op in body:
        if type(op) is k.CallOp:
            graph.link_call(op)
        elif op.regions:
            graph.link_merges(op)
        else:
            graph.link(operands(op), op.outputs)
    return graph


def _is_integer(value: Value) -> bool:
    return info(value.type).kind in "iu"


def _integer_operands(op: Op) -> Iterable[Value]:
    return (
        filter(_is_integer, op.inputs) if isinstance(op, k.ElementwiseOp) and _is_integer(op.output) else ()
    )


def _conversions(body: Sequence[Op], kind: type[Op], to_float: bool) -> list[Op]:
    """The ops of a kind that take an integer to a float, or else a float to an integer."""
    found = (op for op in body if type(op) is kind)
    return [op for op in found if is_float(op.output.type) == to_float != is_float(op.inputs[0].type)]


def _indices(func: k.FuncOp, body: Sequence[Op]) -> set[Hashable]:
    """The arithmetic of the indices from which analyses tell whose elements a thread overwrites."""
    group, accesses = func.alias_groups(), [op for op in body if isinstance(op, k.AccessOp)]
    overwritten = {group[op.array] for op in accesses if type(op) not in (k.LoadOp, k.AccumulateOp)}
    indices = [index for op in accesses if group[op.array] in overwritten for index in op.indices]
    return _flow(body, _integer_operands).upstream(indices)


def _sizes(func: k.FuncOp, body: Sequence[Op]) -> set[Hashable]:
    """The integers that `widen-products` may follow: all that go into a converted product of sizes."""
    converted = [op.inputs[0] for op in _conversions(body, k.ConvertOp, to_float=True)]
    if not converted:
        return set()
    graph, sizes = _flow(body, _integer_operands), list[Value](func.block.args)
    for op in body:
        if isinstance(op, k.DimOp | k.LaunchDimOp) or (type(op) is k.LoadOp and not op.indices):
            sizes += op.outputs
        elif type(op) is k.CallOp:
            pairs = zip(
                op.arguments + k.yielded(op.callee.block), op.callee.block.args + op.outputs, strict=True
            )
            sizes += [target for source, target in pairs if k.constant_value(source) is not None]
    of_sizes = graph.downstream(sizes)

    def is_product(op: Op) -> bool:
        return type(op) is k.MulOp and all(
            x in of_sizes or k.constant_value(x) is not None for x in op.inputs
        )

    return graph.upstream(
        graph.downstream(op.output for op in body if is_product(op)).intersection(converted)
    )


def _bits(body: Sequence[Op]) -> set[Hashable]:
    """The integers that `legalize-cast-bits` may follow: all that go into a float's round trip."""
    back = [op.inputs[0] for op in _conversions(body, k.BitCastOp, to_float=True)]
    if not back:
        return set()
    graph, bits = _flow(body, _integer_operands), _conversions(body, k.BitCastOp, to_float=False)
    return graph.upstream(graph.downstream(op.output for op in bits).intersection(back))


def _updates(func: k.FuncOp, body: Sequence[Op]) -> set[Hashable]:
    """The values that `raise-updates` may follow, from the load of an element that is stored again."""
    if not (shared := shared_accesses(func)):
        return set()
    graph, found = _flow(body, carriers), set[Hashable]()
    for array in {op.array for op in shared}:
        reached = graph.downstream(x for op in shared if op.array is array for x in op.outputs)
        if any(x in reached for op in shared if op.array is array for x in op.values):
            found |= reached
    return found
