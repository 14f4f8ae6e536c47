"""The kernel dialect: the program of one thread, with structured control flow, on scalars and arrays.

Passes write `from kerngrad.dialects import kernel as k`, and then `k.AddOp`.
"""

from xdsl.ir import Dialect

from kerngrad.dialects.base import defined_ops
from kerngrad.dialects.kernel.arithmetic import *  # noqa: F403
from kerngrad.dialects.kernel.arithmetic import NumberAttr
from kerngrad.dialects.kernel.attributes import *  # noqa: F403
from kerngrad.dialects.kernel.attributes import ExtraAttr, PlanAttr, StageAttr
from kerngrad.dialects.kernel.control import *  # noqa: F403
from kerngrad.dialects.kernel.custom import *  # noqa: F403
from kerngrad.dialects.kernel.decompositions import *  # noqa: F403
from kerngrad.dialects.kernel.functions import *  # noqa: F403
from kerngrad.dialects.kernel.gradient import *  # noqa: F403
from kerngrad.dialects.kernel.memory import *  # noqa: F403
from kerngrad.dialects.kernel.singular import *  # noqa: F403
from kerngrad.dialects.types import ArrayType, LocalType

Kernel = Dialect(
    "kernel", defined_ops("kernel"), [ArrayType, LocalType, NumberAttr, StageAttr, PlanAttr, ExtraAttr]
)
