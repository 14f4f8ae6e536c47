"""The tests for special values, as comparisons."""

import math
from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.rewriting import ThreadPass, formula, rewrite
from kerngrad.dialects.types import like


@dataclass(frozen=True)
class LegalizeIsnan(ThreadPass):
    """Turn isnan, isinf, isfinite and signbit into comparisons.

    Before this pass they are ops with boolean results, which differentiation passes by. The comparisons
    are sound because no later pass, LLVM's included, may assume that NaN and infinity are absent.

        %b = kernel.isnan %x    ->    %b = kernel.ne %x, %x
    """

    name = "legalize-isnan"

    def run(self, func: k.FuncOp) -> None:
        rules = {
            k.IsNanOp: formula(lambda x: x.ne(x)),
            k.IsInfOp: formula(lambda x: abs(x).eq(math.inf)),
            k.IsFiniteOp: formula(lambda x: abs(x) < math.inf),
            k.SignbitOp: formula(lambda x: x.bit_cast(like(x.type, "i")) < 0),
        }
        rewrite(func, dict(rules.items()))
