"""Arrays whose expressions have yet to be evaluated (see `runtime/deferred.py`)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kerngrad.arrays import operators
from kerngrad.arrays.array import Array
from kerngrad.language.types import DType
from kerngrad.runtime.memory import Device


class Deferred(Protocol):
    """The expression behind a pending array."""

    dtype: DType
    shape: tuple[int, ...]
    device: Device
    value: Any
    """The one number that it gives, if that is known without a launch, and otherwise None."""

    def evaluate(self) -> Array:
        """An array of the expression's values, which is computed only once."""


class PendingArray(Array):
    """An array that has a type and a shape, but no memory until something asks for its `views`.

    It then becomes a plain `Array`, so that no other array pays for a test.
    """

    __slots__ = ()

    if not TYPE_CHECKING:
        dtype = property(lambda self: self._deferred.dtype)
        shape = property(lambda self: self._deferred.shape)
        views = property(lambda self: self._deferred.evaluate().views)
        dispatch_key = property(lambda self: self._deferred.evaluate().dispatch_key)
        _base = None

    @property
    def device(self) -> str:
        deferred: Deferred = self._deferred
        return deferred.device.name

    def item(self) -> Any:
        value = self._deferred.value
        return self._deferred.evaluate().item() if value is None else value

    def numpy(self) -> NDArray[Any]:
        value, dtype = self._deferred.value, self._deferred.dtype
        return Array.numpy(self) if value is None else np.array(value, dtype.numpy)

    def astype(self, dtype: Any) -> Array:
        result: Array | None = operators.expressions.cast(self, dtype)
        return Array.astype(self, dtype) if result is None else result

    def _copy_to(self, target: Array) -> None:
        if not operators.expressions.store(target, self):
            Array._copy_to(self, target)


PendingArray.__name__ = PendingArray.__qualname__ = "Array"  # for Python's own error messages

set_deferred = vars(Array)["_deferred"].__set__
_set_dtype, _set_shape, _set_views, _set_key, _set_base = (
    vars(Array)[name].__set__ for name in ("dtype", "shape", "views", "dispatch_key", "_base")
)


def fulfil(array: Array, result: Array) -> None:
    """Make a pending array a plain one, on the memory of a new array that the user never gets.

    It keeps that array alive through `_deferred`, so the memory does not count as dropped.
    """
    _set_dtype(array, result.dtype)
    _set_shape(array, result.shape)
    _set_views(array, result.views)
    _set_key(array, result.dispatch_key)
    _set_base(array, None)
    object.__setattr__(array, "__class__", Array)
