"""Enumerations, `match` and `raise`."""

import enum
import math
import pickle

import numpy as np
import pytest
from differences import constant, doubles, marked_line
from like_python import check, on_elements, refusal

import kerngrad as kg


class Phase(enum.Enum):
    SOLID, LIQUID, GAS = 1, 2, 4

    def next(self):
        return Phase.LIQUID if self is Phase.SOLID else Phase.GAS

    @property
    def flows(self):
        return self != Phase.SOLID


class Joint(enum.IntEnum):
    FIXED, HINGE, SLIDER = 0, 3, 7


class Metal(enum.Enum):
    IRON, GOLD = 7.9, 19.3


class Side(enum.StrEnum):
    LEFT, RIGHT = "left", "right"


class Wall(enum.Flag):
    NORTH, SOUTH, EAST = 1, 2, 4


@kg.struct
class Cell:
    phase: Phase
    metal: Metal = Metal.GOLD
    joint: Joint
    heat: float


DENSITY = {Phase.SOLID: 2.0, Phase.LIQUID: 1.5, Phase.GAS: 0.1}


def members(x, n):
    phase, joint, state = Phase.SOLID, Joint.HINGE if n % 2 else Joint.FIXED, 0
    for _ in range(n // 2):
        phase, state = phase.next(), Joint.SLIDER
    metal, side = Metal.IRON if x > 0.5 else Metal.GOLD, Side.LEFT if n > 2 else Side.RIGHT
    total = DENSITY[phase] * x + phase.value + phase.flows * metal.value * x + joint * x + state + bool(joint)
    total += (phase in (Phase.GAS, Phase.SOLID)) + 2 * (side == "left") + 4 * (phase == 1) + 8 * (joint >= 3)
    walls = Wall.NORTH | Wall.EAST if n % 3 else Wall(0)
    walls ^= Wall.EAST
    total += (Wall.EAST in walls) + 2 * bool(~walls & Wall.NORTH) + (Phase(2 ** (n % 3)) is phase)
    return total + sum(each.value * x for each in Metal) + len(Phase) + isinstance(joint, Joint)


def patterns(x, n):
    match n % 3, x > 0.5:
        case 0, True:
            y = x * x
        case (1 | 2) as k, flag if k * x > 0.7:
            y = k * x + flag
        case _, *rest:
            y = x * len(rest)
    for k in range(n):
        match k:
            case 0:
                continue
            case 3:
                break
            case float():
                y = 0.0
            case int(m):
                y = math.sin(y) + m * x
    match Phase.GAS if n > 3 else Phase.SOLID:  # No other case is possible.
        case Phase.SOLID | Phase.LIQUID:
            z = y
        case Phase.GAS:
            z = y * x
    match z > 1:
        case True:
            return z
        case False:
            return -z


@pytest.mark.parametrize("f", [members, patterns])
def test_it_means_what_it_means_in_python(f):
    check(f)


def test_a_member_from_the_host_is_a_constant():
    @kg.kernel
    def pick(phase: Phase, side, joint: Joint, out):
        match phase:
            case Phase.SOLID:
                value = kg.vec2(1.0, 2.0)
            case _:
                value = 5.0
        out[0] = kg.sum(value) + kg.static(len(phase.name)) + len(side.value) + kg.u32(joint) * Joint.HINGE

    for _ in range(3):
        pick[1](Phase.SOLID, Side.LEFT, Joint.HINGE, out := kg.zeros(1))
    assert out.item() == 3 + 5 + 4 + 9
    pick[1](Phase.GAS, Side.RIGHT, 7, out)
    assert out.item() == 5 + 3 + 5 + 21
    for phase, joint, error in (
        (1, 0, TypeError),
        (Joint.FIXED, 0, TypeError),
        (Phase.GAS, Phase.GAS, TypeError),
    ):
        with pytest.raises(error, match="expected a member"):
            pick[1](phase, Side.LEFT, joint, out)


def test_flags_of_an_element_are_safe_when_threads_collide():
    @kg.kernel
    def mark(found: kg.Array[Wall], walls: kg.Array[Wall]):
        walls[0] |= found[kg.tid()]
        walls[1] &= ~found[kg.tid()]

    walls = kg.array([Wall(0), Wall.NORTH | Wall.SOUTH])
    mark[100](kg.array([Wall.NORTH, Wall.EAST] * 50), walls)
    assert [walls[n].item() for n in (0, 1)] == [Wall.NORTH | Wall.EAST, Wall.SOUTH]


def test_fields_and_elements():
    @kg.kernel
    def warm(cells: kg.Array[Cell], like: Cell, before: kg.Array[Phase]):
        i = kg.tid()
        before[i] = cells[i].phase
        if cells[i].metal is like.metal:
            cells[i] = Cell(cells[i].phase.next(), joint=like.joint, heat=cells[i].metal.value)

    cells = kg.array([Cell(), Cell(Phase.LIQUID, Metal.IRON)], Cell)
    before = kg.array([Phase.GAS] * 2, Phase)
    warm[2](cells, Cell(metal=Metal.IRON, joint=Joint.SLIDER), before)
    assert cells[0].item() == Cell(Phase.SOLID) and cells[1].item().phase is Phase.GAS
    assert cells.joint.numpy().tolist() == [0, 7] and cells.heat.numpy().tolist() == [0, np.float32(7.9)]
    assert before.numpy().tolist() == [1, 2] and before[1].item() is Phase.LIQUID
    assert (cells.joint + 1).numpy().tolist() == [1, 8] and kg.sum(cells.joint).item() == 7
    assert (before == Phase.LIQUID).numpy().tolist() == [False, True]
    before[0] = Phase.GAS
    assert pickle.loads(pickle.dumps(before))[0].item() is Phase.GAS
    assert kg.zeros(1, Cell)[0].item().phase == 0 and cells.copy().numpy()["phase"].tolist() == [1, 4]


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda x, n: Phase.GAS + 1, "`.value`"),
        (lambda x, n: n == Phase.GAS, "is never an i32"),
        (lambda x, n: Phase(3).value, "3 is not a valid Phase"),
        (lambda x, n: (Phase.GAS if n else 1) == 1, "no one type"),
        (lambda x, n: len((Phase.GAS if n else Phase.SOLID).name), "Use `match`"),
        (lambda x, n: Cell(1).heat, "must be a Phase"),
    ],
)
def test_what_has_no_meaning_is_refused(f, words):
    assert words in str(refusal(f))


def test_a_value_of_no_member_is_an_error():
    assert "0 is not a valid Phase" in str(refusal(lambda x, n: Phase(n).value, error=kg.KernelError))


class TooLarge(Exception):
    pass


def fail(x):
    raise TooLarge(f"{x:.2f} is {{too}} large")  # <- fail


def raising(x, n):
    total = 0.0
    for k in range(n):
        if x * k > 5:
            total = kg.vec2()
            raise ArithmeticError
        total += math.sin(x * k)
    while n > 9 and fail(x):
        total = 0.0
    return total * (x if x < 2 else fail(x) + 1)


def test_a_path_that_raises_needs_no_value():
    check(raising, every_mode=True)
    with pytest.raises(kg.KernelError, match=r"TooLarge: 2.50 is \{too\} large") as caught:
        on_elements[1](constant([2.5]), raising, doubles(1))
        kg.synchronize()
    assert caught.value.lineno == marked_line("fail")
    assert "ArithmeticError" in str(refusal(lambda x, n: raising(1.9, n), error=kg.KernelError))
    assert "TooLarge" in str(refusal(lambda x, n: kg.grad(fail)(x), error=kg.KernelError))
