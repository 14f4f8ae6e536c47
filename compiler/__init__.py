"""The compiler's two drivers: one for the JIT's requests, and `kopt`. No layer above this imports xDSL.

    driver              a function for each request, which picks pipelines and options
    interfaces          reads a kernel's interface and signatures off its IR
    sparse              the pipelines for kernels with sparse grids
    backend             from a finished variant to LLVM text; `codegen` goes on to machine code or PTX
    kopt                the command; `verify_diagnostics` checks its `expected-error` comments

It may import `language`, `protocol`, `dialects`, `passes`, `lowering` and `runtime`.
"""
