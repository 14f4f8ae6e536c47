"""Random programs, judged by an oracle in plain Python.

    python tests/programs --count 1000 --seed 0 --jobs 2
    python tests/programs --count 500 --inline never --rotate
    python tests/gpusim tests/programs --count 100 --device cuda
    python tests/programs --seed 17 --modes hvp --show
    python tests/programs --large --count 200 --no-optimize

Program number N is the same on every run. It is checked in reverse mode, in forward mode with the
dot-product identity, and by `kg.hvp` and by nested blocks against differences of gradients; `--modes` picks
among those. A failure is shrunk, and printed as a script that needs only kerngrad and NumPy.

    script.py     what a program is: a Python script, with a few helpers
    elements.py   the names and shapes of element types
    generator/    makes race-free kernels, and host code around them
    oracle/       runs a script's text with its own `kg`, checks for races and bounds the rounding
    runner.py     runs it with kerngrad, and compares every array's values and derivatives
    shrinker.py   edits a failing script for as long as it fails in the same way
    large/        programs with large launches, for `--large`, with a vectorised oracle of their own

Where threads collide, the script notes who won (`follow`, `witness`). The oracle checks that some order of
the threads gives that outcome, and differentiates the program as it then ran. In the mode `deterministic`
the threads must be as if in order, and each result must have the same bits with 1, 2 and 7 of the CPU's.
"""
