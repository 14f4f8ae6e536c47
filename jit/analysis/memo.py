"""Questions about launches, whose answers are remembered by all that they depend on."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from kerngrad.jit.analysis.symbolic import PathConstraints
from kerngrad.protocol.index_expr import AccessSet, IndexExpr
from kerngrad.runtime.memory import View

T = TypeVar("T")
Dim = tuple[int, ...]

_MEMORY = 4096
_RETRIES = 64
_EAGER_TRIALS = 8
_WORDS = {"i8": "b7x", "u8": "B7x", "bool": "B7x", "i16": "h6x", "u16": "H6x", "i32": "i4x", "u32": "I4x"}
_UNKNOWN: Any = object()


class LaunchParams(NamedTuple):
    dim: Dim
    views: Sequence[View]
    arguments: Mapping[int, int]
    """They may be `SymInt`."""

    def number(self, node: IndexExpr) -> int | None:
        """The value of a node that is given by the launch."""
        match node.op:
            case "constant":
                return node.literal[0]
            case "argument":
                return self.arguments[node.literal[0]]
            case "threads":
                return self.dim[node.literal[0]]
            case "extent":
                return self.views[node.literal[0]].shape[node.literal[1]]
        return None


class LaunchAnalysis(Generic[T]):
    """A question. It may depend on `dim`, integer arguments, and the shapes and strides of arrays."""

    is_literal = False
    """Whether an answer is the value of its own repr. Only then may it hold `SymInt` numbers."""

    def __init__(self, indexing: AccessSet, measured: Iterable[int] = ()) -> None:
        self.nodes, self.accesses = indexing
        self.arrays = tuple(sorted({access.array for access in self.accesses if access.kind != "check"}))
        arguments = {node.literal[0]: node.type for node in self.nodes if node.op == "argument"}
        words = [_WORDS.get(t, "Q" if t == "u64" else "q") if (t := arguments.get(n)) else "8x"
                 for n in range(max(arguments, default=-1) + 1)]  # fmt: skip
        self.arguments = sorted(arguments)
        self.unpack = struct.Struct("<" + "".join(words)).unpack_from
        self._measured = sorted(
            {*self.arrays, *measured, *(n.literal[0] for n in self.nodes if n.op == "extent")}
        )
        self._answers: dict[tuple[Any, ...], AnalysisCache[T]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (AccessSet(self.nodes, self.accesses),)

    def __call__(self, dim: Dim, views: Sequence[View], scalars: bytes) -> T:
        return self.at(dim, views).of(views, scalars)

    def at(self, dim: Dim, views: Sequence[View], placement: object = None) -> AnalysisCache[T]:
        """For all launches on arrays like these. `placement` tells apart the ways in which they overlap."""
        key = dim, placement, *[views[n].geometry for n in self._measured]
        if (answers := self._answers.get(key)) is None:
            if len(self._answers) >= _MEMORY:
                self._answers.clear()
            answers = self._answers[key] = AnalysisCache(self, dim)
        return answers

    def answer(self, params: LaunchParams) -> T:
        raise NotImplementedError


class AnalysisCache(Generic[T]):
    """Those for launches that differ only in their scalars, and in where their arrays lie.

    Once an integer is seen to change, as `t` does in `x[t + 1, i]`, the question is worked through with
    that as an unknown. This gives a rule, which holds for a whole range of it.
    """

    __slots__ = (
        "_dim",
        "_evaluator",
        "_first",
        "_known",
        "_misses",
        "_retries",
        "_rules",
        "_unpack",
        "_varying",
    )

    def __init__(self, evaluator: LaunchAnalysis[T], dim: Dim) -> None:
        self._evaluator = evaluator
        self._dim = dim
        self._unpack = evaluator.unpack
        self._known: dict[object, T] = {}
        """By the integers that they depend on, and also by all of the scalars, which is quicker."""
        self._retries = 0
        self._rules: tuple[Callable[..., T], ...] = ()
        self._first: tuple[int, ...] = ()
        self._varying: set[int] = set()
        self._misses = 0

    def of(self, views: Sequence[View], scalars: bytes) -> T:
        # Bytes remember their hash, so a launch's several questions share that work.
        if (answer := self._known.get(scalars, _UNKNOWN)) is _UNKNOWN:
            return self._find(views, scalars)
        return answer

    def _find(self, views: Sequence[View], scalars: bytes) -> T:
        numbers, params = self._unpack(scalars), self._known
        if numbers in params:
            # Where a float changes with each launch, its bytes would crowd out all else.
            self._retries += 1
            return (
                params.setdefault(scalars, params[numbers]) if self._retries < _RETRIES else params[numbers]
            )
        for rule in self._rules:
            if (answer := rule(*numbers)) is not _UNKNOWN:
                break
        else:
            answer = self._work_out(views, numbers)
        if len(params) >= 2 * _MEMORY:
            params = self._known = {}
        params[numbers] = params[scalars] = answer
        return answer

    def _work_out(self, views: Sequence[View], numbers: tuple[int, ...]) -> T:
        self._misses += 1
        self._first = self._first or numbers
        self._varying.update(n for n, number in enumerate(numbers) if number != self._first[n])
        # A trial is slow, and with an index such as `t % 2` its rule covers nothing else.
        if not self._varying or (self._misses > _EAGER_TRIALS and self._misses.bit_count() > 1):
            return self._ask(views, numbers)
        trial = PathConstraints(numbers, [n for n in range(len(numbers)) if n not in self._varying])
        answer = self._ask(views, trial.unknowns)
        text = repr(answer) if self._evaluator.is_literal else "answer"
        rule: Callable[..., T] = trial.function(text, answer=answer, otherwise=_UNKNOWN)
        self._rules = rule, *self._rules
        return rule(*numbers)

    def _ask(self, views: Sequence[View], numbers: Sequence[int]) -> T:
        arguments = dict(zip(self._evaluator.arguments, numbers, strict=True))
        return self._evaluator.answer(LaunchParams(self._dim, views, arguments))
