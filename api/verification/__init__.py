"""Dense Jacobians, finite differences and `kg.gradcheck`.

    spec            the call that is to be differentiated, and the wanted blocks
    jacobians       evaluates it for each row, column or difference, and `gradcheck` compares those
    sandbox         returns to the same state after each evaluation
    substitution    shows a function private or f64 copies of its arrays
    plots           pictures of Jacobians; `progress` shows a line on the terminal

It may import `language`, `protocol`, `runtime`, `arrays`, `jit` and `autograd`.
"""
