"""Finds the types and the compiled code of array expressions, in memory or on disk, or else compiles them.

Both start from a list `v` of an `Expression` and the arguments of its steps, to which captures are appended.
"""

import functools
import pickle
from collections.abc import Sequence
from typing import Any

from kerngrad.jit.dispatch import CaptureTree, DispatchTree, Options, start_trace
from kerngrad.jit.program import compiling, reported
from kerngrad.language.captures import Capture, argument_key
from kerngrad.protocol.expressions import Expression, Inference
from kerngrad.runtime import cache
from kerngrad.runtime.isolation import isolated

_MOST_TREES = 4096


class InferenceTree(CaptureTree[Inference]):
    """What the last step of an expression gives, for one tuple of argument keys."""

    def _load(self, captures: Sequence[Capture]) -> Inference | None:
        stored = cache.load(self._key_of(captures))
        return None if stored is None else pickle.loads(stored)

    @isolated
    def _compile(self, values: list[Any]) -> tuple[Inference, list[Capture]]:
        with compiling(values[0].name, "import"):
            from kerngrad.frontend.whole_arrays import infer

        trace = start_trace(values)
        with reported(values[0].name, "frontend"):
            inference = infer(trace)
        cache.store(self._key_of(trace.captures), pickle.dumps(inference))
        return inference, trace.captures


def inference_tree(values: list[Any]) -> InferenceTree:
    """The tree that infers the last step of an expression. Each element is given by its type."""
    return InferenceTree(cache.key("inference", repr((values[0], *map(argument_key, values[1:])))))


def dispatch_tree(values: list[Any], rank: int, checked: bool) -> DispatchTree:
    """The tree that has the code of an expression, for a launch with `rank` axes."""
    return _dispatch_tree(values[0], tuple(map(argument_key, values[1:])), rank, checked)


@functools.lru_cache(maxsize=_MOST_TREES)
def _dispatch_tree(expression: Expression, keys: tuple[str, ...], rank: int, checked: bool) -> DispatchTree:
    return DispatchTree(repr((expression, keys, rank, checked)), rank, Options(None, checked, None))
