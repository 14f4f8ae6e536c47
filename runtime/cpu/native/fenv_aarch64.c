// The floating-point environment on AArch64. It is the register FPCR, whose default is zero.

#include "fenv.h"

int64_t get_fpcr(void) __asm__("llvm.aarch64.get.fpcr");
void set_fpcr(int64_t value) __asm__("llvm.aarch64.set.fpcr");

int64_t fenv_set_default(void) {
    int64_t found = get_fpcr();
    if (found != 0)
        set_fpcr(0);
    return found;
}

void fenv_restore(int64_t saved) {
    if (saved != 0)
        set_fpcr(saved);
}
