"""A short run of each fuzzer in `fuzz/`, and the inputs that once failed."""

from collections import Counter
from random import Random

import pytest
from fuzz import frontend, kopt

from kerngrad.lowering import pipelines

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(("fuzzer", "count"), [(frontend, 60), (kopt, 60)], ids=["frontend", "kopt"])
def test_a_mutant_compiles_or_gets_a_located_error(fuzzer, count):
    outcomes = Counter()
    for seed in range(count):
        print(text := fuzzer.make(Random(seed)))  # The last that pytest shows is the one that failed.
        outcomes[fuzzer.run(text)] += 1
    assert outcomes["compiled"] and outcomes["refused"]


def test_the_kernels_to_mutate_are_valid():
    for program in frontend.programs():
        frontend.translate(program)


def test_a_crash_that_kopt_catches_is_still_a_fault(monkeypatch):
    monkeypatch.setattr(pipelines.PASSES["simplify"], "apply", lambda *_: {}["key"])
    with pytest.raises(Exception, match="internal error"):
        kopt.run("// -p simplify\n")
