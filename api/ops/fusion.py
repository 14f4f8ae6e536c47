"""Defers element-wise operations, and decides what each launch computes and what it stores.

An operation with no effects gives a pending array (`runtime/deferred.py`), whose node joins those of its
operands. A launch computes all the pending nodes below its own, in registers. They stay pending, so an
intermediate that has a name but is never read costs nothing. One that a second launch needs is then stored.

What is fused follows from the program alone, and not from what has been compiled, so that each run of a
function makes the same launches.
"""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from kerngrad.arrays.array import Array, allocate
from kerngrad.arrays.indexing import Shape
from kerngrad.arrays.pending import PendingArray, fulfil, new_array, set_deferred
from kerngrad.language.types import DType
from kerngrad.language.values import TensorValue
from kerngrad.ops.broadcasting import broadcast
from kerngrad.ops.inference import Typing
from kerngrad.ops.launching import Listing, Node, Space, operation
from kerngrad.ops.operands import device_of
from kerngrad.protocol.expressions import Write
from kerngrad.runtime import deferred, determinism
from kerngrad.runtime.callsites import Position, calling_position
from kerngrad.runtime.deferred import pending
from kerngrad.runtime.memory import Buffer, Device
from kerngrad.runtime.monitor import blocks
from kerngrad.runtime.recorders import thread
from kerngrad.runtime.write_hooks import lock

_MOST_STEPS = 64
"""The size at which a DAG is cut, that is, evaluated so that the next operation starts a new one."""
_ENOUGH_STEPS = 24
"""The size at which it is cut at a line where that has happened before. A loop so repeats its kernels."""
_MOST_PENDING = 32
"""How many arrays may be pending at once. A write to what any of them reads looks through them all."""
_CHEAP = 8
"""The greatest cost, in additions, of an operand that is computed again for each element of a broadcast."""
_LARGE_BYTES = 1 << 20
_MOST_RETAINED_BYTES = 64 << 20
"""How much memory that the user has dropped may be kept alive by pending arrays, beyond one buffer."""

STORE = operation("store", Write(), ("result", "value"))


class _State:
    """What one thread has deferred.

    Attributes:
        steps: the sum of the sizes of its operations so far.
        cuts: the sites at which a DAG has been cut since the last flush, by the identity of their code.
        large: the large buffers that its pending arrays have read.
        latest: in deterministic mode, the arrays of its last operations.
        is_eager: whether it defers nothing.
    """

    __slots__ = ("cuts", "is_eager", "large", "latest", "steps")

    def __init__(self) -> None:
        self.steps = 0
        self.cuts: dict[tuple[int, int], Position] = {}
        self.large: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self.latest: deque[weakref.ref[Array]] = deque()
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
        is_read: whether another pending node has it as a term.
        is_computed: whether a launch has computed it.
    """

    __slots__ = (
        *("array", "context", "cost", "device", "dtype", "first"),
        *("is_computed", "is_read", "last", "shape", "size"),
    )

    array: weakref.ref[Array]
    context: Context | None
    cost: int
    device: Device
    dtype: DType
    first: int
    is_computed: bool
    is_read: bool
    last: int
    shape: Shape
    size: int

    def evaluate(self) -> Array:
        with lock:
            if self.result is None:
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


def defer(typing: Typing, operands: Sequence[Any]) -> Array | None:
    """The pending array of an operation that `may_defer`. None if its operands do not allow that."""
    state, call = _thread.state, thread.opaque_call
    if state.is_eager:
        return None
    context = state, thread.block, thread.no_grad, thread.base, call
    is_watched = call is not None or (blocks.open and blocks.are_concerned(False))
    if typing.check:
        typing.check([None, *operands])
    terms: list[Any] = []
    shape, device, is_mixed = None, None, False
    size, cost, first = typing.size, typing.cost, state.steps
    with lock:
        for term in operands:
            if type(term) is PendingArray and (node := term._deferred).context == context:
                term, own, where, node.is_read = node, node.shape, node.device, True
                size, cost = size + node.size, cost + node.cost
                if node.first < first:
                    first = node.first
            elif isinstance(term, Array):
                buffer = term.views[0].buffer
                if (buffer.foreign or buffer.taint or is_watched) and not _may_read_later(buffer):
                    return None
                own, where, buffer.has_readers = term.shape, buffer.device, True
                if buffer.nbytes >= _LARGE_BYTES and not blocks.open:
                    term = _retained(term, state)
            else:
                terms.append(TensorValue(term.dtype, term.data.copy()) if type(term) is TensorValue else term)
                continue
            terms.append(term)
            if shape is None:
                shape, device = own, where
            elif own != shape or where is not device:
                is_mixed = True
        if shape is None or device is None:
            return None
        if is_mixed:
            device, shape = device_of(operands), shape_of(operands)
            for term in terms:
                if type(term) is Pending and not _may_inline(term, shape):
                    term.evaluate()
        site, last = calling_position(), state.steps + typing.size
        if size > last - first:  # The sum counts a node once for each use.
            size = last - first
        if size > _ENOUGH_STEPS and (size > _MOST_STEPS or _was_cut(state, site)):
            state.cuts[id(site[0]), site[1]] = site
            _evaluate_all(_alive(state))
            size, cost, first = typing.size, typing.cost, state.steps
        elif len(pending) >= _MOST_PENDING and not determinism.enabled:
            _evaluate_all(_alive()[: _MOST_PENDING // 2])
        node = new_array(Pending)
        node.operation, node.terms, node.result, node.site = typing.operation, terms, None, site
        node.dtype, node.shape, node.device, node.context = typing.dtypes[0], shape, device, context
        node.size, node.cost, node.first = size, cost, first
        node.last = state.steps = last
        node.is_read = node.is_computed = False
        array = new_array(PendingArray)
        set_deferred(array, node)
        node.array = weakref.ref(array, pending.discard)
        pending.add(node.array)
        if determinism.enabled:
            _limit_age(state, node)
    return array


def _was_cut(state: _State, site: Position) -> bool:
    """Whether to cut a DAG early. Not in deterministic mode, where a second run must round as the first."""
    return (id(site[0]), site[1]) in state.cuts and not determinism.enabled


def _limit_age(state: _State, newest: Pending) -> None:
    """Evaluate the array that has stayed pending for `_MOST_PENDING` operations of its thread, if any.

    Unlike a limit on their number, this does not depend on what earlier code or other threads left pending.
    """
    state.latest.append(newest.array)
    if len(state.latest) > _MOST_PENDING and type(oldest := state.latest.popleft()()) is PendingArray:
        oldest._deferred.evaluate()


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
        if pending and (nodes := [each for each in listing.values if type(each) is Pending]):
            # No other thread may write what these read until the launch has been made.
            return _launch(f"fused_{name}", listing, space, nodes, ())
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
    listing = Listing()
    for root in roots:
        if root not in listing.numbers:
            listing.add(root)
    nodes, name = [each for each in listing.values if type(each) is Pending], last.operation.name
    _launch(name if len(nodes) == 1 else f"fused_{name}", listing, last.shape, nodes, roots)


def _launch(
    name: str, listing: Listing, space: Space | Shape, nodes: list[Pending], roots: Sequence[Pending]
) -> None:
    """Launch a listing with these pending nodes. It stores the `roots`, and what is worth keeping."""
    for node in nodes:
        if node.is_computed:
            roots = _to_store(nodes, roots, space if type(space) is Space else Space(space))
            break
    results = []
    for root in roots:
        results.append(result := allocate(root.shape, root.dtype, root.device, False))
        listing.add(Node(STORE, result, root))
    listing.launch(name, space)
    for node in nodes:
        node.is_computed = True
    for root, result in zip(roots, results, strict=True):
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
    ours = [node for node in nodes if node.context and (state is None or node.context[0] is state)]
    return sorted(ours, key=lambda node: node.last)


def _pending_terms(node: Pending) -> list[Pending]:
    return [term for term in node.terms if type(term) is Pending and term.result is None]


def _reachable(roots: Iterable[Pending], excluded: set[Pending]) -> set[Pending]:
    """Some nodes and the pending ones below them, as far as paths lead that avoid the `excluded`."""
    found, work = set(roots), list(roots)
    while work:
        for term in _pending_terms(work.pop()):
            if term not in found and term not in excluded:
                found.add(term)
                work.append(term)
    return found


def _evaluate_all(roots: Sequence[Pending]) -> None:
    """Evaluate some nodes, given oldest first. Those of one shape that share work get one launch."""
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
    for members, _ in groups:
        if members := [member for member in members if member.result is None]:
            _evaluate(members)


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


def evaluate_thread() -> None:
    """Evaluate this thread's pending arrays, and forget where its DAGs were cut."""
    state = _thread.state
    state.cuts.clear()
    if pending:
        with lock:
            _evaluate_all(_alive(state))


deferred.install(SimpleNamespace(evaluate_readers=evaluate_readers, evaluate_thread=evaluate_thread))
