// The floating-point environment of a thread: its rounding mode, its subnormals and its traps.
//
// This is the only native code that depends on the processor. runtime/cpu/pool.py links in one fenv_*.c.
#pragma once

#include "system.h"

#pragma GCC visibility push(hidden)

// Sets the default environment, and gives what `fenv_restore` needs to undo that.
int64_t fenv_set_default(void);
void fenv_restore(int64_t saved);

#pragma GCC visibility pop
