// The floating-point environment on x86-64. Kernels and libm use SSE, which the register MXCSR controls.

#include "fenv.h"

#define MXCSR_DEFAULT 0x1f80u // All traps masked, round to nearest, and subnormals are kept.
#define MXCSR_FLAGS 0x3fu     // These bits only record exceptions.
#define UNCHANGED (-1)

int64_t fenv_set_default(void) {
    uint32_t found = __builtin_ia32_stmxcsr();
    if ((found & ~MXCSR_FLAGS) == MXCSR_DEFAULT)
        return UNCHANGED;
    __builtin_ia32_ldmxcsr(MXCSR_DEFAULT);
    return found;
}

void fenv_restore(int64_t saved) {
    if (saved != UNCHANGED)
        __builtin_ia32_ldmxcsr((uint32_t)saved);
}
