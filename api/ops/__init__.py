"""Whole-array expressions. Each operation writes a few lines of the kernel language and launches them.

So types, derivatives, devices and the code cache are those of any kernel, and no rule is repeated here.
"""
