"""Built-ins that are written in the kernel language, and so need no rule in the compiler.

To add one, define it in one of these modules under `@builtin` and export it from `kerngrad`.

It may import the rest of `language`.
"""
