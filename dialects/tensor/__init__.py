"""The tensor dialect: whole vectors and matrices as SSA values, above the kernel dialect's scalars.

Passes write `from kerngrad.dialects import tensor as t`, and then `t.MatmulOp`. As in MLIR, the kernel
dialect's constants, element-wise ops, loads, stores, branches and loops take tensors too.

    ops        parts, products and reductions of tensors
    arrays     a thread's own arrays, and outer products that are added to an array
    building   functions that add those ops to a builder, with folding

It may import `protocol`, xDSL, and `base`, `builder`, `interfaces`, `kernel` and `types` of `dialects`.
"""

from xdsl.ir import Dialect

from kerngrad.dialects.base import defined_ops
from kerngrad.dialects.tensor.arrays import *  # noqa: F403
from kerngrad.dialects.tensor.building import *  # noqa: F403
from kerngrad.dialects.tensor.ops import *  # noqa: F403
from kerngrad.dialects.tensor.ops import IntegersAttr

Tensor = Dialect("tensor", defined_ops("tensor"), [IntegersAttr])
