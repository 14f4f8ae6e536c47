"""What a release pickled still loads, and what is pickled now names no module that could be renamed."""

import copy
import importlib
import pickle
import pickletools
import subprocess
import sys
import zipfile
from pathlib import Path

import cloudpickle
import pytest
from samples.stored import SAMPLES

import kerngrad as kg
from kerngrad import storage

pytestmark = pytest.mark.cpu_only

TESTS = Path(__file__).parents[1]
RELEASE = TESTS / "samples" / "0.1.0.zip"


def released(name):
    """The pickles of one sample, in the order of their protocols."""
    with zipfile.ZipFile(RELEASE) as archive:
        names = [
            each for each in archive.namelist() if each.startswith(f"{name}.") and each.endswith("pickle")
        ]
        return [archive.read(each) for each in names]


def in_a_new_process(code, data=b""):
    done = subprocess.run(
        [sys.executable, "-c", code], input=data, cwd=TESTS, capture_output=True, timeout=300
    )
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("name", SAMPLES)
def test_what_the_release_stored_loads_under_each_protocol(name):
    pickles = released(name)
    assert len(pickles) >= 2
    for pickled in pickles:
        SAMPLES[name].check(pickle.loads(pickled))


LOAD_FIRST = """
import io, pickle, sys
data = sys.stdin.buffer.read()
assert "kerngrad" not in sys.modules
loaded = {load}
from samples.stored import SAMPLES, kg
SAMPLES["{name}"].check(loaded)
assert callable(kg.kernel) and callable(kg.array) and callable(kg.devices)
"""


@pytest.mark.parametrize(
    ("name", "load"),
    [
        *(
            (name, "pickle.loads(data)")
            for name in ("Optimizers", "Jacobians", "Errors", "Code", "PublicNames")
        ),
        ("HashGrids", "pickle._Unpickler(io.BytesIO(data)).load()"),  # the unpickler that joblib extends
    ],
)
def test_what_the_release_stored_loads_before_kerngrad_is_imported(name, load):
    in_a_new_process(LOAD_FIRST.format(name=name, load=load), released(name)[-1])


def test_what_the_release_stored_with_pytorch_loads():
    load = "__import__('torch').load(io.BytesIO(data), weights_only=False)"
    with zipfile.ZipFile(RELEASE) as archive:
        in_a_new_process(LOAD_FIRST.format(name="HashGrids", load=load), archive.read("HashGrids.pt"))


def test_a_module_of_an_old_package_can_be_the_first_that_a_pickle_names():
    code = "import pickle, sys; assert pickle.load(sys.stdin.buffer) is sys.modules['kerngrad'].gather"
    in_a_new_process(code, b"ckerngrad.expressions.gathering\ngather\n.")


@pytest.mark.parametrize("old", storage._OLD_MODULES)
def test_each_old_name_resolves_and_hides_nothing(old):
    public = {name: getattr(kg, name) for name in kg.__all__}
    for name in storage._OLD_MODULES[old].split():
        assert pickle.loads(f"ckerngrad.{old}\n{name}\n.".encode()) is storage.find(name)
    module = importlib.import_module(f"kerngrad.{old}")
    assert [name for name in public if getattr(kg, name) is not public[name]] == []
    path = Path(kg.__file__).parent.joinpath(*old.split("."))
    assert hasattr(module, "__file__") == (
        path.with_suffix(".py").exists() or (path / "__init__.py").exists()
    )


def modules_named(pickled):
    """The modules of kerngrad in a pickle. Before protocol 4, each is followed by a space and a name."""
    texts = [text.partition(" ")[0] for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)]
    return {text for text in texts if text.partition(".")[0] == "kerngrad"}


@pytest.mark.parametrize("name", SAMPLES)
def test_new_pickles_name_one_module(name):
    sample = SAMPLES[name]
    # A plain function or class goes by its public name.
    expected = {"kerngrad.storage"} | ({"kerngrad", "kerngrad.optim"} if name == "PublicNames" else set())
    # Only protocol 4 and later can name the function inside a decorator.
    protocols = range(4 if name == "Code" else 0, pickle.HIGHEST_PROTOCOL + 1)
    for pickled in [*(pickle.dumps(sample.make(), n) for n in protocols), cloudpickle.dumps(sample.make())]:
        assert modules_named(pickled) == expected
        sample.check(pickle.loads(pickled))


@pytest.mark.parametrize("name", SAMPLES)
def test_deep_copies_are_whole(name):
    if name in ("Arrays", "Structs"):  # A copy of an array has no gradient.
        original = SAMPLES[name].make()[0][-1]
        assert copy.deepcopy(original).numpy().tobytes() == original.numpy().tobytes()
    else:
        SAMPLES[name].check(copy.deepcopy(SAMPLES[name].make()))


def test_a_shallow_copy_of_a_grid_shares_its_build():
    _, ((_, cells), *_) = SAMPLES["HashGrids"].make()
    assert (other := copy.copy(cells)) is not cells and other.order is cells.order


def test_a_name_from_a_later_release():
    with pytest.raises(ValueError, match=r"`Lion`.*upgrade"):
        pickle.loads(pickle.dumps(kg.optim.Adam(kg.ones(1))).replace(b"Adam", b"Lion"))
