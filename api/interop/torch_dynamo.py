"""A call of a `kg.torch_op` that Dynamo, the frontend of `torch.compile`, is tracing.

Dynamo traces `apply`, `_flatten` and `_unflatten`, and so takes the arguments apart by its own rules.
`_stage` runs at compile time, and makes a `StagedCall` of the leaves. Tensors, and numbers that Dynamo has
made symbolic, become inputs of the call's node. Any other leaf is a constant, or an object whose identity is
guarded.

Shape inference runs the function once more than the user asked for, which not every function can bear. So
without `result_shapes` a call is staged only under `fullgraph=True`, and is otherwise a break in the graph.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalSource
from torch._dynamo.variables.builder import SourcelessBuilder, VariableBuilder

from kerngrad.arrays.array import Array
from kerngrad.arrays.pytree import mapped, parts
from kerngrad.interop import in_torch
from kerngrad.interop.calls import FlatCall
from kerngrad.interop.captures import CapturedValues
from kerngrad.interop.torch_library import Meta, StagedCall, call_staged
from kerngrad.interop.torch_runs import Tensors
from kerngrad.interop.torch_shapes import declared_shapes, inferred_shapes
from kerngrad.interop.torch_state import StateLog, UsedState, contents
from kerngrad.language.errors import Error, Frame

_Recipe = Callable[[list[Any]], Any]
"""Gives an argument at run time, and appends to a list the mutable objects that it makes for that.

It does not keep alive the objects whose identity is guarded.
"""


# What Dynamo traces


def apply(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    checkpoint: bool,
    result_shapes: Callable[..., Any] | None,
) -> Any:
    """Add a call of a `kg.torch_op` to the graph, or break the graph to make it."""
    is_fullgraph: bool = False
    plan: Any = None
    comptime(_set_is_fullgraph)
    if is_fullgraph or result_shapes is not None:
        leaves: list[Any] = []
        treedef = _flatten((fn, result_shapes, args, kwargs), leaves)  # noqa: F841  `_set_plan` reads it.
        comptime(_set_plan)
    if plan is None:
        return in_torch.apply(fn, args, kwargs, checkpoint, result_shapes)
    key, tensors, integers, floats, arrays, result_treedef = plan
    # A product keeps a float symbolic, where Dynamo would otherwise compile for each of its values.
    data = [torch.ones((), dtype=torch.float64, device="cpu") * leaves[n] for n in floats]
    data += [torch.from_numpy(leaves[n]) for n in arrays]
    outputs = call_staged(key, [leaves[n] for n in tensors], [leaves[n] for n in integers], data)
    return _unflatten(result_treedef, outputs, [])


def _flatten(value: Any, leaves: list[Any]) -> Any:
    """Append a structure's leaves, and return its treedef: a leaf's number, or a type, keys and treedefs."""
    kind = type(value)
    keys: tuple[Any, ...] = ()
    if value is None:
        return None
    if kind in (list, tuple) or (isinstance(value, tuple) and hasattr(kind, "_fields")):
        items = list(value)
    elif kind in (dict, collections.OrderedDict):
        keys, items = tuple(value), list(value.values())
    elif _is_plain_dataclass(value):
        keys = tuple([field.name for field in dataclasses.fields(value)])
        items = [getattr(value, name) for name in keys]
    else:
        leaves.append(value)
        return len(leaves) - 1
    return kind, keys, tuple([_flatten(part, leaves) for part in items])


def _is_plain_dataclass(value: Any) -> bool:
    """Whether a value is a dataclass whose fields are all that it holds."""
    # Dynamo cannot look up attributes of the first two classes.
    if isinstance(value, (np.ndarray, functools.partial)) or not dataclasses.is_dataclass(type(value)):
        return False
    names = list(value.__dict__.keys()) if hasattr(value, "__dict__") else []
    return all([name in type(value).__dataclass_fields__ for name in names])


def _unflatten(treedef: Any, leaves: Sequence[Any], made: list[Any]) -> Any:
    """The inverse of `_flatten`. It appends to `made` each container that is not a tuple."""
    if treedef is None or isinstance(treedef, int):
        return None if treedef is None else leaves[treedef]
    kind, keys, children = treedef
    items = [_unflatten(child, leaves, made) for child in children]
    if issubclass(kind, tuple):
        return tuple(items) if kind is tuple else kind(*items)
    if issubclass(kind, (list, dict)):
        value = items if kind is list else kind(zip(keys, items, strict=True))
    else:
        value = object.__new__(kind)
        for name, part in zip(keys, items, strict=True):
            object.__setattr__(value, name, part)  # It may be frozen.
    made.append(value)
    return value


# What runs at compile time


class _CannotStage(Exception):
    """Says why a call cannot be a node of the graph."""


def _set_is_fullgraph(context: Any) -> None:
    tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    is_fullgraph = tx.output.root_tx.one_graph or tx.error_on_graph_break
    tx.symbolic_locals["is_fullgraph"] = variables.ConstantVariable.create(bool(is_fullgraph))


def _set_plan(context: Any) -> None:
    tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()

    def local(name: str) -> Any:
        return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()

    try:
        if tx.output.export:
            raise _CannotStage("an exported program cannot call Python")
        leaves = [each.realize() for each in local("leaves").items]
        plan = _stage(tx, _recipe(tx, local("treedef"))([]), leaves, local("checkpoint").as_python_constant())
    except (_CannotStage, NotImplementedError) as reason:  # The second is Dynamo's, for what it cannot tell.
        if local("is_fullgraph").as_python_constant():
            context.graph_break(f"this call of a kg.torch_op cannot be in the graph: {reason}")
    else:
        tx.symbolic_locals["plan"] = _variable(tx, plan)


def _variable(tx: Any, value: Any) -> Any:
    """Dynamo's variable for a constant. A user's class gets a global, by which compiled code can find it."""
    if type(value) is tuple:
        return variables.TupleVariable([_variable(tx, each) for each in value])
    if isinstance(value, type) and value.__module__ != "builtins":
        return VariableBuilder(tx, GlobalSource(tx.output.install_global_by_id("__kerngrad", value)))(value)
    return SourcelessBuilder.create(tx, value)


class _Slot:
    """Stands for a tensor among the arguments."""


class _Arguments:
    """Rebuilds the function and its arguments from their leaves. Its tuples have the numbers of leaves."""

    def __init__(self, tx: Any, treedef: Any, leaves: Sequence[Any]) -> None:
        def where(test: Callable[[Any], bool]) -> tuple[int, ...]:
            return tuple(n for n, leaf in enumerate(leaves) if test(leaf))

        def is_symbolic(leaf: Any, kind: type) -> bool:
            return isinstance(leaf, variables.SymNodeVariable) and leaf.python_type() is kind

        self.arrays = where(lambda leaf: isinstance(leaf, variables.NumpyNdarrayVariable))
        self.tensors = where(
            lambda leaf: (
                isinstance(leaf, variables.TensorVariable) and issubclass(leaf.python_type(), torch.Tensor)
            )
        )
        self.integers = where(lambda leaf: is_symbolic(leaf, int))
        self.floats = where(lambda leaf: is_symbolic(leaf, float))
        inputs = {*self.arrays, *self.tensors, *self.integers, *self.floats}
        self._recipes = [
            (lambda _: _Slot()) if n in inputs else _recipe(tx, leaf) for n, leaf in enumerate(leaves)
        ]
        self._treedef = treedef

    def rebuild(self, integers: Sequence[Any], data: Sequence[Any], made: list[Any]) -> Any:
        """The function, its `result_shapes`, and the positional and keyword arguments. See `_Recipe`."""
        leaves = [recipe(made) for recipe in self._recipes]
        for n, value in zip(self.integers + self.floats + self.arrays, [*integers, *data], strict=True):
            leaves[n] = value
        return _unflatten(self._treedef, leaves, made)

    @contextlib.contextmanager
    def make_call(self, state: UsedState, integers: Sequence[Any], data: Tensors) -> Iterator[FlatCall]:
        """A context for a call's first run, which refuses the changes that the compiled code would miss."""
        count = len(self.floats)  # The arrays are copied since the graph may reuse their memory.
        values = [each.item() for each in data[:count]] + [each.numpy().copy()[()] for each in data[count:]]
        copies = values[count:]
        call = _flat_call(rebuilt := self.rebuild(integers, values, copies))
        before = [*map(_held, copies)]
        with state.unchanged(rebuilt[0], rebuilt[2:]):
            yield call
        for copy, old in zip(copies, before, strict=True):
            if _held(copy) != old:
                raise Error(
                    f"{call.name} changes a {type(copy).__name__} that torch.compile has copied for it",
                    [state.frame],
                    "Return the new value as a result, or keep it in an object that is made outside the "
                    "compiled code and is no list, dict or dataclass.",
                )


def _held(copy: Any) -> object:
    """Something that changes with what one of a call's copies holds directly."""
    if isinstance(copy, CellType):
        return contents(copy.cell_contents, depth=0)
    if dataclasses.is_dataclass(copy):
        copy = getattr(copy, "__dict__", None) or parts(copy)
    return contents(copy, depth=1)


def _flat_call(rebuilt: Any) -> FlatCall:
    fn, _, args, kwargs = rebuilt
    call = FlatCall(fn, args, kwargs)
    call.flatten_arguments(_Slot)
    return call


def _stage(tx: Any, treedef: Any, leaves: Sequence[Any], checkpoint: bool) -> tuple[Any, ...]:
    """Make a `StagedCall` that lives as long as the compiled code, and return the plan of `apply`."""
    start = len(log := StateLog.of(tx))
    arguments = _Arguments(tx, treedef, leaves)
    inputs = [Meta.of(_example(leaves[n])) for n in arguments.tensors]
    integers = [leaves[n].sym_num for n in arguments.integers]
    data = [float(leaves[n].sym_num.node.hint or 0) for n in arguments.floats]
    for each in (_example(leaves[n]) for n in arguments.arrays):
        data.append(torch.zeros([int(extent) for extent in each.shape], dtype=each.dtype).numpy()[()])

    fn, result_shapes, *rest = arguments.rebuild(integers, data, [])
    mapped(lambda _: _refuse("a tensor lies in a container that Dynamo cannot open"), rest, torch.Tensor)
    others = _refuse_pending_writes(tx, captured := CapturedValues(fn, rest))

    def rebuild(integers: Sequence[Any]) -> tuple[FlatCall, Any]:
        rebuilt = arguments.rebuild(integers, data, [])
        return _flat_call(rebuilt), rebuilt[1]

    try:
        call, _ = rebuild(integers)
        if result_shapes is None:
            shapes, result = inferred_shapes(lambda values: rebuild(values)[0], inputs, integers)
        else:
            with tx.output.fake_mode:
                shapes, result = declared_shapes(rebuild, inputs, integers)
    except Exception as error:
        notes = "\n".join(getattr(error, "__notes__", ()))
        raise _CannotStage(f"{type(error).__name__}: {error}\n{notes}") from error
    results: list[Any] = []
    result_treedef = _flatten(result, results)
    if results != list(range(len(results))):
        _refuse(f"{call.name} returns a container that Dynamo cannot build")

    is_ordered = tx.output.current_tracer.parent is None
    state = log.used_from(start, captured, _user_frame(tx))
    log.keep_apart(state, others, captured)
    make_call = functools.partial(arguments.make_call, state)
    staged = StagedCall(make_call, shapes, checkpoint, is_ordered, state.frame)
    tx.output.add_graph_finalizer(functools.partial(_check_shared_memory, captured, staged))
    tx.output.cleanups.append(lambda: staged)  # Dynamo keeps these until it drops the code.
    positions = arguments.tensors, arguments.integers, arguments.floats, arguments.arrays
    return staged.key, *positions, result_treedef


def _refuse(reason: str) -> None:
    raise _CannotStage(reason)


def _example(variable: Any) -> Any:
    """The fake tensor of one of Dynamo's variables."""
    return variable.as_proxy().node.meta["example_value"]


def _user_frame(tx: Any) -> Frame:
    while tx.parent is not None and str(tx.f_globals.get("__name__")).startswith("kerngrad."):
        tx = tx.parent
    return Frame(tx.f_code.co_filename, tx.lineno, 1, tx.f_code.co_name)


def _recipe(tx: Any, variable: Any) -> _Recipe:
    """How to make at run time the value for which one of Dynamo's variables stands."""
    variable = variable.realize()
    if isinstance(variable, variables.TensorVariable):
        _refuse("its function captures a tensor of the compiled code. Pass that as an argument")
    if isinstance(variable, variables.SymNodeVariable):
        return _constant(variable.evaluate_expr())
    if isinstance(variable, variables.NestedUserFunctionVariable):
        return _function_recipe(tx, variable)
    if isinstance(variable, variables.UserMethodVariable):
        return _applied(MethodType, _constant(variable.fn), _recipe(tx, variable.obj))
    if isinstance(variable, variables.FunctoolsPartialVariable):
        keywords = {name: _recipe(tx, each) for name, each in variable.keywords.items()}
        function, *positional = [_recipe(tx, each) for each in (variable.func, *variable.args)]
        return lambda made: functools.partial(
            function(made),
            *[each(made) for each in positional],
            **{name: each(made) for name, each in keywords.items()},
        )
    effects = tx.output.side_effects
    for value in effects.keepalive if variable.source is not None else ():
        if type(value) in (list, dict, set) and effects.id_to_variable.get(id(value)) is variable:
            install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))  # The function may change it.
            return _constant(value)
    if type(variable) in (variables.TupleVariable, variables.ListVariable):
        kind = variable.python_type()
        return _applied(lambda *items: kind(items), *[_recipe(tx, each) for each in variable.items])
    is_object = (
        variables.UserDefinedObjectVariable | variables.UserFunctionVariable | variables.NNModuleVariable
    )
    if variable.source is not None and isinstance(variable, is_object):
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        value = variable.fn if isinstance(variable, variables.UserFunctionVariable) else variable.value
        with contextlib.suppress(TypeError):
            return _applied(weakref.ref(value))
        return _constant(value)
    if not variable.is_python_constant():
        _refuse(
            f"it is given a {variable.python_type_name()} that the compiled code makes. Make that outside"
        )
    value = variable.as_python_constant()
    return _applied(value.copy) if type(value) in (dict, set) else _constant(value)


def _constant(value: Any) -> _Recipe:
    return lambda _: value


def _applied(function: Callable[..., Any], *arguments: _Recipe) -> _Recipe:
    def make(made: list[Any]) -> Any:
        value = function(*[each(made) for each in arguments])
        made += [value] if type(value) in (list, dict, set, CellType) else []
        return value

    return make


def _function_recipe(tx: Any, variable: Any) -> _Recipe:
    """The recipe of a function that the compiled code defines, with its closure as that is now."""
    code, scope = variable.get_code(), variable.f_globals
    closure = getattr(variable.closure, "items", ())
    for cell, name in zip(closure, code.co_freevars, strict=True):
        StateLog.of(tx).note_cell(cell, name)
    values = [tx.output.side_effects.load_cell(cell) for cell in closure]
    if any(each is variable for each in values):
        _refuse("its function calls itself. Define that outside the compiled code")
    cells = [_applied(CellType, _recipe(tx, each)) for each in values]
    given = {
        "__defaults__": variable.defaults,
        "__kwdefaults__": variable.kwdefaults,
        "__annotations__": variable.var_getattr(tx, "__annotations__"),
    }
    attributes = {name: _recipe(tx, each) for name, each in given.items() if each is not None}

    def make(made: list[Any]) -> Any:
        function = FunctionType(code, scope, closure=tuple(cell(made) for cell in cells))
        for name, recipe in attributes.items():
            setattr(function, name, recipe(made))
        return function

    return make


def _refuse_pending_writes(tx: Any, captured: CapturedValues) -> list[Any]:
    """Refuse a function that reads what the compiled code has changed, which takes effect only at its end.

    Return the variables of the other objects with such changes, which the function does not reach for now.
    """
    effects, holders, others = tx.output.side_effects, captured.holders(), []
    changed = [name for name in tx.output.root_tx.symbolic_globals if captured.may_read(name)]
    changed += _captured_inputs(tx.output.root_tracer.graph, captured, written=True).values()
    for identity, variable in effects.id_to_variable.items():
        if isinstance(variable, variables.TensorVariable):
            continue
        if isinstance(variable, variables.CellVariable) or variable not in effects.store_attr_mutations:
            is_changed = variable.mutation_type is not None and effects.is_modified(variable)
        else:
            is_changed = any(map(captured.may_read, effects.store_attr_mutations[variable]))
        if is_changed and identity in holders:
            changed.append(holders[identity])
        elif is_changed:
            others.append(variable)
    if changed:
        _refuse(
            f"the compiled code changes `{changed[0]}`, which its function reads. Pass that as an argument"
        )
    return others


def _check_shared_memory(captured: CapturedValues, staged: StagedCall, module: Any) -> None:
    """Once the graph is complete, see to it that neither it nor the function writes memory that both use.

    The backend does not know of the function's accesses, and may move the graph's own past the call.
    """
    for name in _captured_inputs(module.graph, captured, written=True).values():
        raise Error(
            f"the compiled code changes `{name}`, which the function of a kg.torch_op reads",
            [staged.frame],
            "Pass that as an argument, or change it outside the compiled code.",
        )
    staged.read_by_graph = _captured_inputs(module.graph, captured, written=False)


def _captured_inputs(graph: Any, captured: CapturedValues, written: bool) -> dict[tuple[int, int], str]:
    """The extents of the inputs that a graph writes, or does not, each with a capture that overlaps it."""
    inputs = [node.meta.get("grapharg") for node in graph.find_nodes(op="placeholder")]
    extents = [
        extent
        for each in inputs
        if each and isinstance(each.fake_tensor, torch.Tensor) and bool(each.fake_tensor._version) == written
        for extent in _extents(each.example)
    ]
    return {
        (first, last): name
        for name, value in (captured.named_values() if extents else ())
        for start, end in _extents(value)
        for first, last in extents
        if max(start, first) < min(end, last)
    }


def _extents(value: Any) -> list[tuple[int, int]]:
    """For each allocation of an array or a tensor, the address of its first byte and that after its last."""
    if isinstance(value, Array):
        return [(view.buffer.address, view.buffer.address + view.buffer.nbytes) for view in value.views]
    if isinstance(value, np.ndarray):
        return [np.lib.array_utils.byte_bounds(value)]
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        last = sum((extent - 1) * stride for extent, stride in zip(value.shape, value.stride(), strict=True))
        with contextlib.suppress(RuntimeError):  # A wrapper, such as a batch, has no memory of its own.
            if start := value.data_ptr():
                return [(start, start + (last + 1) * value.element_size())]
    return []
