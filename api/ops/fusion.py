"""Defers element-wise operations, and decides what each launch computes and what it stores.

An operation with no effects gives a pending array (`runtime/deferred.py`), whose node joins those of its
operands. A launch computes all the pending nodes below its own, in registers. They stay pending, so an
intermediate that has a name but is never read costs nothing. One that a second launch needs is then stored.

What is fused does not depend on the code cache. In deterministic mode it does not depend on earlier
expressions either, so that each run of a function makes the same launches.
"""

from __future__ import annotations

import contextlib
import math
import operator
import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from kerngrad.arrays.array import Array, allocate
from kerngrad.arrays.indexing import Shape
from kerngrad.arrays.pending import PendingArray, fulfil, set_deferred
from kerngrad.language.captures import argument_key
from kerngrad.language.types import DType, ScalarType, TensorType, f64, host
from kerngrad.language.values import TensorValue
from kerngrad.ops.broadcasting import broadcast
from kerngrad.ops.inference import typing_of, typings
from kerngrad.ops.launching import BUILT_IN, Listing, Node, Operation, Space, operation
from kerngrad.ops.operands import device_of
from kerngrad.protocol.expressions import Call
from kerngrad.runtime import deferred, determinism, scalars
from kerngrad.runtime.callsites import Position, calling_position
from kerngrad.runtime.cpu.allocator import PHYSICAL_BYTES
from kerngrad.runtime.cpu.device import CPU
from kerngrad.runtime.deferred import pending
from kerngrad.runtime.memory import Buffer, Device
from kerngrad.runtime.monitor import blocks
from kerngrad.runtime.recorders import thread
from kerngrad.runtime.write_hooks import lock

_MOST_STEPS = 64
"""The size at which a DAG is cut, that is, evaluated so that the next operation starts a new one."""
_ENOUGH_STEPS = 40
"""The size at which it is cut at a line where that has happened before. A loop so repeats its kernels."""
_MOST_PENDING = 32
"""How many arrays may be pending at once. A write to what any of them reads looks through them all."""
_CHEAP = 8
"""The greatest cost, in additions, of an operand that is computed again for each element of a broadcast."""
_LARGE_BYTES = 1 << 20
_MOST_RETAINED_BYTES = 64 << 20
"""How much memory that the user has dropped may be kept alive by pending arrays, beyond one buffer."""
_LEAST_IRREGULAR, _MOST_ORDERS, _MOST_REMEMBERED = 6, 8, 4096
"""One line fuses a set of operations, in DAGs of at least so many steps, in at most so many orders."""

_orders: set[tuple[Operation, ...]] = set()
_variety: Counter[tuple[Position, frozenset[Operation]]] = Counter()

_VALUES = (int, float, np.generic, TensorValue, ScalarType, TensorType)
"""Besides built-ins, the operands that mean the same later. A `TensorValue` does once it is copied."""
_CONSTANT = operation("constant", Call((None,)), ("type", "value"))
_is_computed, _forget, _new = operator.attrgetter("is_computed"), pending.discard, object.__new__


class _State:
    """What one thread has deferred.

    Attributes:
        steps: the sum of the sizes of its operations so far.
        cuts: the sites at which a DAG has been cut since the last flush, by the identity of their code.
        large: the large buffers that its pending arrays have read.
        latest: in deterministic mode, the arrays of its last operations.
        most_pending: at how many pending arrays, of all threads, it looks for some to evaluate.
        is_eager: whether it defers nothing.
    """

    __slots__ = ("cuts", "is_eager", "large", "latest", "most_pending", "steps")

    def __init__(self) -> None:
        self.steps = 0
        self.cuts: dict[tuple[int, int], Position] = {}
        self.large: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self.latest: deque[weakref.ref[Array]] = deque()
        self.most_pending = _MOST_PENDING
        self.is_eager = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.state = _State()


_thread = _Thread()

Context = tuple[Any, ...]
"""A thread's `_State`, and then all of `recorders.thread` that decides how a launch is recorded."""


def _context() -> Context:
    return _thread.state, thread.block, thread.no_grad, thread.base, thread.opaque_call


class Pending(Node):
    """The node of a deferred operation. Use it only while holding `lock`.

    Attributes:
        array: a weak reference to its array, which may die while other nodes still need this one.
        context: that in which it was written, until it is evaluated.
        first, last: the thread's `steps` at the start of its oldest operation, and at the end of its own.
        size, cost: upper bounds on those of the operations in its DAG.
        value: the number that it holds, if `folding.py` has found that.
        is_read: whether another pending node has it as a term.
        is_computed: whether a launch has computed it.
        failure: with no context and no result, the error of the launch that was to compute it.
    """

    __slots__ = (
        *("array", "context", "cost", "device", "dtype", "failure", "first"),
        *("is_computed", "is_read", "last", "shape", "size", "value"),
    )

    array: weakref.ref[Array]
    context: Context | None
    cost: int
    device: Device
    dtype: DType
    failure: Exception
    first: int
    is_computed: bool
    is_read: bool
    last: int
    shape: Shape
    size: int
    value: float | None

    def evaluate(self) -> Array:
        with lock:
            if self.result is None:
                if self.context is None:
                    raise self.failure
                _evaluate([self])
        assert self.result is not None
        return self.result

    def settle(self, result: Array) -> None:
        """Take an array for the node's values, and let go of all that it took to compute them."""
        result.views[0].buffer.has_readers = self.is_read
        self.result = result
        if (array := self.array()) is not None:
            fulfil(array, result)
            pending.discard(self.array)
        self.terms, self.context = (), None


# Deferring


def defer(untyped: Operation, operands: Sequence[Any]) -> Array | None:
    """The pending array of an operation on each element of its operands, or None if it must be launched now.

    Each operation passes here, so the usual case makes as few calls as it can.
    """
    state, block, call = _thread.state, thread.block, thread.opaque_call
    context = state, block, thread.no_grad, thread.base, call
    is_watched = blocks.open and (call is not None or blocks.are_concerned(False))
    key, terms = [untyped, host.float_type is f64], []
    shape, device, is_mixed = None, None, False
    size = cost = 0
    first = state.steps
    with lock:
        for term in operands:
            kind = type(term)
            if kind is PendingArray and (node := term._deferred).context == context and node.result is None:
                term, own, where, node.is_read = node, node.shape, node.device, True
                size, cost = size + node.size, cost + node.cost
                if node.first < first:
                    first = node.first
            elif kind is Array or kind is PendingArray:
                buffer = term.views[0].buffer
                if (buffer.foreign or buffer.taint or is_watched) and not _may_read_later(buffer):
                    return None
                own, where, buffer.has_readers = term.shape, buffer.device, True
                if buffer.nbytes >= _LARGE_BYTES and not blocks.open:
                    term = _retained(term, state)
            elif kind is float or isinstance(term, BUILT_IN):
                key.append(kind if kind is float else term)
                terms.append(term)
                continue
            elif isinstance(term, _VALUES):
                key.append((argument_key(term),))
                terms.append(TensorValue(term.dtype, term.data.copy()) if type(term) is TensorValue else term)
                continue
            else:
                return None
            key.append(term.dtype.key)
            terms.append(term)
            if shape is None:
                shape, device = own, where
            elif own != shape or where is not device:
                is_mixed = True
        typing = typings.get(tuple(key)) or typing_of(untyped, operands)
        if not typing.may_defer or shape is None or device is None or state.is_eager:
            return None
        if typing.check:
            typing.check([None, *operands])
        if is_mixed:
            device, shape = device_of(operands), shape_of(operands)
            if _nbytes(shape, typing.dtypes[0]) > PHYSICAL_BYTES:  # The error belongs to this line.
                return None
            for term in terms:
                if type(term) is Pending and not _may_inline(term, shape):
                    term.evaluate()
        if size > state.steps - first:  # The sum counts a node once for each use.
            size = state.steps - first
        if size >= _ENOUGH_STEPS and _cuts(state, size + typing.size):
            size, cost, first = 0, 0, state.steps
        elif size > 2 and shape and size * _nbytes(shape, typing.dtypes[0]) > _MOST_RETAINED_BYTES:
            _limit_dropped([term for term in terms if type(term) is Pending and term.result is None])
        node = _new(Pending)
        node.operation, node.terms, node.result, node.value = typing.operation, terms, None, None
        node.site = None if block is None else calling_position(3)  # Only an adjoint could fail.
        node.dtype, node.shape, node.device = typing.dtypes[0], shape, device
        node.size, node.cost, node.first = size + typing.size, cost + typing.cost, first
        node.last = state.steps = state.steps + typing.size
        return _publish(node, context)


def constant(value: float, dtype: ScalarType) -> Array:
    """A pending 0-d array on the CPU whose value is known. No recorder may be on the stack."""
    state, node = _thread.state, _new(Pending)
    node.operation, node.terms, node.result, node.value = _CONSTANT, (dtype, value), None, value
    node.site, node.dtype, node.shape, node.device = None, dtype, (), CPU
    node.size, node.cost, node.first = 1, 0, state.steps
    node.last = state.steps = state.steps + 1
    return _publish(node, (state, None, thread.no_grad, None, None))


def _publish(node: Pending, context: Context) -> Array:
    """Make the array of a new node."""
    if len(pending) >= context[0].most_pending and not determinism.enabled:
        _limit_number(context[0])
    node.context = context
    node.is_read = node.is_computed = False
    set_deferred(array := _new(PendingArray), node)
    node.array = weakref.ref(array, _forget)
    pending.add(node.array)
    if determinism.enabled:
        _limit_age(context[0], node)
    return array


def _cuts(state: _State, size: int) -> bool:
    """Evaluate the thread's pending arrays if the present operation would make too large a DAG. Say if so."""
    code, instruction = site = calling_position()
    # In deterministic mode a second run must round as the first, so earlier cuts do not count.
    if size <= _MOST_STEPS and (determinism.enabled or (id(code), instruction) not in state.cuts):
        return False
    state.cuts[id(code), instruction] = site
    _evaluate_all(_alive(state))
    return True


def _limit_number(state: _State) -> None:
    """Evaluate the older half of the pending arrays if there are too many."""
    with lock:
        alive = _alive()
        ours = [node for node in alive if _is_free_to_evaluate(node, state)]
        state.most_pending = _MOST_PENDING + len(alive) - len(ours)
        if len(ours) >= _MOST_PENDING:
            _evaluate_all(ours[: len(ours) // 2])


def _is_free_to_evaluate(node: Pending, state: _State) -> bool:
    """False for a node that another thread records, whose recorders may be in the middle of a command."""
    return node.context is not None and (node.context[0] is state or not (node.context[1] or node.context[3]))


def _limit_age(state: _State, newest: Pending) -> None:
    """Evaluate the array that has stayed pending for `_MOST_PENDING` operations of its thread, if any.

    Unlike a limit on their number, this does not depend on what earlier code or other threads left pending.
    """
    state.latest.append(newest.array)
    if len(state.latest) > _MOST_PENDING and type(oldest := state.latest.popleft()()) is PendingArray:
        oldest._deferred.evaluate()


def _nbytes(shape: Shape, dtype: DType) -> int:
    """About the bytes of an array, to within a small factor."""
    return 4 * math.prod(shape) * (1 if type(dtype) is ScalarType else dtype.size)


def _limit_dropped(roots: list[Pending]) -> None:
    """Evaluate some nodes if their DAG is all that keeps several arrays alive, and those are large."""
    dropped: dict[Buffer, int] = {}
    uses: Counter[Buffer] = Counter()
    for node in _reachable(roots, set()):
        for term in node.terms:
            if type(term) is Pending and term.result is not None and term.array() is None:
                dropped[term.result.views[0].buffer] = term.result.views[0].buffer.nbytes
            elif type(term) is Array:
                uses[term.views[0].buffer] += 1
    term = None
    for buffer, count in uses.items():
        # In a block the terms are the user's own arrays (see `_retained`), so only references can tell.
        if buffer.is_dropped() or (
            blocks.open and buffer.user and sys.getrefcount(buffer.user()) <= 1 + count
        ):
            dropped[buffer] = buffer.nbytes
    if len(dropped) > 2 and sum(dropped.values()) > _MOST_RETAINED_BYTES:
        for root in roots:
            root.evaluate()


def shape_of(operands: Iterable[Any]) -> Shape:
    """The shape to which the arrays among some operands broadcast."""
    return broadcast(tuple([operand.shape for operand in operands if isinstance(operand, Array)]))


def _may_read_later(buffer: Buffer) -> bool:
    """Whether we would hear of each change to a buffer, and no monitor has to act on a read of it."""
    call, ident = thread.opaque_call, threading.get_ident()
    if buffer.taint or (buffer.foreign if call is None else not call.owns(buffer)):
        return False
    return not any(
        buffer in each.monitor.lost if each.monitor.thread == ident else each.is_live(buffer)
        for each in blocks.open
    )


def _may_inline(node: Pending, shape: Shape) -> bool:
    """Whether to compute a node at each element of a shape to which it broadcasts."""
    return node.cost <= _CHEAP or node.shape == shape or math.prod(node.shape) == math.prod(shape)


def _retained(array: Array, state: _State) -> Array:
    """The term for an array on a large buffer, which lets that show whether the user has dropped it.

    If pending arrays keep too much alive in that way, they are evaluated. This is not for use while a block
    is open, since that may free what is dropped.
    """
    if (buffer := array.views[0].buffer) not in state.large:
        if not pending:
            state.large.clear()
        dropped = [each.nbytes for each in state.large if each.is_dropped() and each.has_readers]
        if len(dropped) > 1 and sum(dropped) > _MOST_RETAINED_BYTES:
            _evaluate_all(_alive(state))
            state.large.clear()
        state.large.add(buffer)
    return Array(array.dtype, array.views)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Launch each of this thread's operations at once, for the length of a `with` statement."""
    state = _thread.state
    before, state.is_eager = state.is_eager, True
    try:
        yield
    finally:
        state.is_eager = before


# Launching


def term_of(operand: Any, shape: Shape) -> Any:
    """An operand as a term of a launch over a shape that is made at once: its node, if that can be fused."""
    if type(operand) is not PendingArray:
        return operand
    node: Pending = operand._deferred
    return node if node.context == _context() and _may_inline(node, shape) else node.evaluate()


def launch(name: str, writes: Sequence[Node], space: Space | Shape) -> None:
    """Launch some nodes that write to arrays, with the pending nodes among their terms.

    The caller has evaluated the pending readers of those arrays, by `deferred.before_change`.
    """
    listing = Listing()
    with lock:
        for write in writes:
            listing.add(write)
        if _is_irregular(listing):
            _evaluate_singly(listing)
            return launch(name, writes, space)
        if listing.pending:  # No other thread may write what these read until the launch has been made.
            return _launch(f"fused_{name}", listing, space, ())
    listing.launch(name, space)


def _evaluate(roots: Sequence[Pending]) -> None:
    """Store some nodes of one shape and one context in new arrays, by one launch. The last is the newest."""
    last = roots[-1]
    if last.context != (present := _context()):
        assert last.context is not None
        try:
            _thread.state, thread.block, thread.no_grad, thread.base, thread.opaque_call = last.context
            return _evaluate(roots)
        finally:
            _thread.state, thread.block, thread.no_grad, thread.base, thread.opaque_call = present
    if last.value is not None and len(roots) == 1:
        result = allocate((), last.dtype, CPU, False)
        scalars.cell(result.views[0]).value = last.value
        return last.settle(result)
    listing, name = Listing(), last.operation.name
    for root in roots:
        if root not in listing.numbers:
            listing.add(root)
    if _is_irregular(listing):
        return _evaluate_singly(listing)
    try:
        _launch(name if len(listing.pending) == 1 else f"fused_{name}", listing, last.shape, roots)
    except Exception as error:
        _fail(set(roots), error)
        raise


def _fail(roots: set[Pending], error: Exception) -> None:
    """Have some nodes, and all that are computed from them, raise an error again only when they are read.

    If they stayed pending, each later block of the thread would raise it.
    """
    for node in [*roots, *[x for x in _alive() if not roots.isdisjoint(_reachable([x], set()))]]:
        node.terms, node.context, node.failure = (), None, error
        pending.discard(node.array)


def _is_irregular(listing: Listing) -> bool:
    """Whether a DAG is yet another order of operations that this line has already fused in many others.

    A loop that branches on the host makes those without end, and each would be compiled to be run once.
    """
    if len(listing.pending) < _LEAST_IRREGULAR or determinism.enabled:
        return False
    if (order := tuple([node.operation for node in listing.pending])) in _orders:
        return False
    if len(_orders) >= _MOST_REMEMBERED:
        _orders.clear()
        _variety.clear()
    _variety[key := (calling_position(), frozenset(order))] += 1
    if _variety[key] > _MOST_ORDERS:
        return True
    _orders.add(order)
    return False


def _evaluate_singly(listing: Listing) -> None:
    """Launch each pending node of a listing by itself. This uses the listing up."""
    nodes = listing.pending[::-1]
    for part in (listing.pending, listing.values, listing.numbers):  # so that each result is freed in turn
        part.clear()
    while nodes:
        nodes.pop().evaluate()


def _launch(name: str, listing: Listing, space: Space | Shape, roots: Sequence[Pending]) -> None:
    """Launch a listing that has pending nodes. It stores the `roots`, and what is worth keeping."""
    nodes: list[Pending] = listing.pending
    if True in map(_is_computed, nodes):
        roots = _to_store(nodes, roots, Space.of(space))
    results = []
    for root in roots:
        results.append((root, result := allocate(root.shape, root.dtype, root.device, False)))
        listing.add_store(result, root)
    listing.launch(name, space)
    for node in nodes:
        node.is_computed = node.value is None
    for root, result in results:
        root.settle(result)


def _to_store(nodes: list[Pending], roots: Sequence[Pending], space: Space) -> Sequence[Pending]:
    """The roots, and the lowest nodes whose storing keeps a third launch from computing any node again."""
    if space.threads:
        return roots
    needed = set(alive := _alive())
    inside = set(nodes)
    for node in _reachable([node for node in alive if node not in inside], inside):
        needed.update(_pending_terms(node))
    stored, repeated = [], set[Pending]()
    for node in nodes:
        is_repeated = node.is_computed or not repeated.isdisjoint(_pending_terms(node))
        if node in roots or (is_repeated and node in needed and node.shape == space.shape):
            stored.append(node)
        elif is_repeated:
            repeated.add(node)
    return stored


# Evaluating many


def _alive(state: _State | None = None) -> list[Pending]:
    """The nodes of the pending arrays of one thread or of all, oldest first."""
    nodes = [array._deferred for reference in list(pending) if (array := reference()) is not None]
    ours = [x for x in nodes if x.context and x.result is None and (state is None or x.context[0] is state)]
    return sorted(ours, key=lambda node: node.last)


def _pending_terms(node: Pending) -> list[Pending]:
    return [term for term in node.terms if type(term) is Pending and term.result is None]


def _reachable(roots: Iterable[Pending], excluded: set[Pending]) -> set[Pending]:
    """Some nodes and the pending ones below them, as far as paths lead that avoid the `excluded`."""
    work = list(roots)
    found = set(work)
    for node in work:
        for term in node.terms:
            if type(term) is Pending and term.result is None and term not in found and term not in excluded:
                found.add(term)
                work.append(term)
    return found


def _evaluate_all(roots: Sequence[Pending]) -> None:
    """Evaluate some nodes, given oldest first. Those of one shape that share work get one launch."""
    if len(roots) == 1:
        return _evaluate(roots)
    groups: list[tuple[list[Pending], set[Pending]]] = []
    for root in roots:
        members, nodes = [root], _reachable([root], set())
        for group in list(groups):
            others, theirs = group
            is_related = others[0].shape == root.shape and not nodes.isdisjoint(theirs)
            if is_related and len(nodes | theirs) <= 2 * _MOST_STEPS:
                groups.remove(group)
                members, nodes = others + members, nodes | theirs
        groups.append((members, nodes))
    failure = None
    for members, _ in groups:
        try:
            if members := [x for x in members if x.result is None and x.context is not None]:
                _evaluate(members)
        except Exception as error:  # The others must not outlast their block or their operands.
            failure = failure or error
    if failure is not None:
        raise failure


def _reads(node: Pending, buffer: Buffer) -> bool:
    """Whether one of a node's own terms is on a buffer."""
    for term in node.terms:
        array = term.result if type(term) is Pending else term
        if isinstance(array, Array) and array.views[0].buffer is buffer:
            return True
    return False


def evaluate_readers(buffer: Buffer) -> None:
    """Evaluate the lowest pending arrays that read a buffer. Those above them then read their results."""
    with lock:
        if pending:
            stops = set(alive := _alive())
            _evaluate_all([x for x in alive if any(_reads(node, buffer) for node in _reachable([x], stops))])
        buffer.has_readers = False


def evaluate_thread(and_others: bool) -> None:
    """Evaluate this thread's pending arrays, and forget where its DAGs were cut."""
    state = _thread.state
    state.cuts.clear()
    if pending:
        with lock:
            _evaluate_all(_alive(state))
            for node in _alive() if and_others else ():
                if _is_free_to_evaluate(node, state):
                    node.evaluate()


deferred.install(
    SimpleNamespace(evaluate_readers=evaluate_readers, evaluate_thread=evaluate_thread, eagerly=eagerly)
)
