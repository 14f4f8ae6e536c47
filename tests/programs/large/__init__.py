"""Random programs with large launches of odd sizes, which reach the optimisations that small ones never do.

program.py    what a program is, and the script that runs it in each mode
generator.py  composes launches from loop nests, indices and terms
calculus.py   whole-array operations with their derivatives, and bounds on their rounding
oracle.py     interprets a kernel's text with those, for all threads and trips at once
runner.py     runs a script with kerngrad, and compares every entry
"""
