"""The decorator and the parameter annotations of library functions."""

from typing import Annotated, Any, cast

from kerngrad.language.function import Category, LibraryFunction
from kerngrad.language.intrinsics import Declaring, array_among
from kerngrad.language.types import DType, ScalarType, TensorType


class _Builtin(LibraryFunction):
    """A library function that, on the host, also applies to each element of arrays."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (array := array_among((*args, *kwargs.values()))) is not None:
            return array._call_builtin(self, args, kwargs)
        return super().__call__(*args, **kwargs)


class _Search(LibraryFunction):
    """A library function that finds a component. Of an array, that could mean either of two things."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if array_among((*args, *kwargs.values())) is not None:
            raise TypeError(
                f"kg.{self.name} takes a vector, not an array. For each vector in an array a, use "
                f"kg.map(kg.{self.name}, a), and to search among its elements, a.numpy().{self.name}()"
            )
        return super().__call__(*args, **kwargs)


builtin, search = cast(Declaring, _Builtin), cast(Declaring, _Search)


def _is_number(t: DType) -> bool:
    return isinstance(t, ScalarType)


def _is_numeric(t: DType) -> bool:
    return isinstance(t, ScalarType | TensorType)


def _is_vector(t: DType) -> bool:
    return isinstance(t, TensorType) and len(t.shape) == 1


def _is_vector3(t: DType) -> bool:
    return isinstance(t, TensorType) and t.shape == (3,)


def _is_matrix(t: DType) -> bool:
    return isinstance(t, TensorType) and len(t.shape) == 2


def _is_square(t: DType) -> bool:
    return isinstance(t, TensorType) and len(t.shape) == 2 and t.shape[0] == t.shape[1]


def _is_quaternion(t: DType) -> bool:
    return isinstance(t, TensorType) and t.kind == "quat"


Real = Annotated[Any, Category("a number", _is_number, floats=True)]
Reals = Annotated[Any, Category("a number, a vector or a matrix", _is_numeric, floats=True)]
Numbers = Annotated[Any, Category("a number, a vector or a matrix", _is_numeric)]
Tensor = Annotated[Any, Category("a vector or a matrix", lambda t: isinstance(t, TensorType))]
RealTensor = Annotated[
    Any, Category("a vector or a matrix", lambda t: isinstance(t, TensorType), floats=True)
]
Vector = Annotated[Any, Category("a vector", _is_vector)]
RealVector = Annotated[Any, Category("a vector", _is_vector, floats=True)]
Vector3 = Annotated[Any, Category("a vector of 3", _is_vector3)]
RealVector3 = Annotated[Any, Category("a vector of 3", _is_vector3, floats=True)]
Matrix = Annotated[Any, Category("a matrix", _is_matrix)]
RealMatrix = Annotated[Any, Category("a matrix", _is_matrix, floats=True)]
Square = Annotated[Any, Category("a square matrix", _is_square)]
RealSquare = Annotated[Any, Category("a square matrix", _is_square, floats=True)]
Quaternion = Annotated[Any, Category("a quaternion", _is_quaternion)]
