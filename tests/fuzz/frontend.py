"""Mutates the syntax trees of kernels, and compiles them as far as they go."""

import ast
import copy
import math
import warnings
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from random import Random

import llvmlite.binding as llvm
from xdsl.dialects.builtin import ModuleOp

import kerngrad as kg
from kerngrad.dialects.text import parse_module, print_module
from kerngrad.language import intrinsics, sources
from kerngrad.language.function import Function
from kerngrad.lowering import pipelines
from kerngrad.lowering.targets import to_llvm, to_ptx
from kerngrad.passes.verify.kernel import verify

SUFFIX = ".py"
FILENAME = "<mutant>"

_ATOMS = """
    0; 1; -1; 2; 3; 64; 255; -129; 2147483647; -2147483648; 4294967296; 18446744073709551616; 10**400; 0.0
    -0.0; 0.5; 1e39; 1e-320; 1e999; math.nan; True; False; None; ...; ''; 'é{'; b'x'; 1j; (); (1,); [1, 2.0]
    ((), ()); range(3); range(0); range(2**40); kg; math; np; float; int; bool; str; tuple; kg.f64; kg.u8
    kg.Array; kg.vec3; kg.tid(); kg.vec2(1, 2); kg.vec3i(1); kg.mat22(1); kg.mat33d(); kg.quat(); kg.u8(200)
    kg.i8(-128); kg.u64(1); kg.i64(-1); kg.f64(0.1); kg.vec2() > 0; kg.matrix((2, 3), int)(1); kg.random()
    np.float32(1); np.pi; TABLE; WEIGHTS; GRAVITY; FIELD; FIELD[0]; FIELD.shape; kg.tid() > 0; f'{kg.tid()}'
    range(kg.tid()); kg.vector(1, bool)(True); print(); kg.vector(17)(0.5); kg.matrix((17, 2))(kg.tid())
    kg.vector(20, int)(); kg.zeros(3, float); kg.full((2, 9), kg.tid()); lambda: 1; itertools; np.sin"""
_WRAPPERS = """
    -A; ~A; +A; not A; A[B]; A[B, B]; A[()]; A[B:]; A[::B]; A[0]; A[-1]; A.x; A.xy; A.shape; A.dtype; A.T
    A.at; A.ndim; A(); A(B); A(*B); (A, B); (*A, B); A if B else A; A if kg.tid() else B; B if kg.tid() else A
    A and B; A or B; A is B; A in B; A < B < A; A == B; (t := A); f'{A}'; f'{A:{B}}'; f'{A!r:5}'; kg.static(A)
    F(A); F(A); F(A); F(A, B); F(A, B); F(B, A); F(A, A); F(A, B, B); F(*A); F(A, dtype=B); type(A)(B)
    [A for t in B]; [A for t in range(2)]; F(A for t in B); F(A for t in range(kg.tid()) if B); A[:, B]
    (lambda t: A)(B); (lambda t, s=A: s * t)(B); kg.full(A, B); kg.full(17, A)[B]; kg.zeros(A, B); A.zyx
    kg.jacfwd(A)(B); kg.hessian(lambda t: t * A)(B); kg.vector(17)(A); itertools.product(A, B)"""
_OPERATORS = "+ - * / // % ** @ << >> & | ^ < >= !="
_STATEMENTS = [
    *["break", "continue", "return", "return A", "pass", "assert A, B", "print(A, B)", "F(A, B)", "V = A"],
    *[
        "V += A",
        "V *= A",
        "V: A = B",
        "V, t = A",
        "V, *t = A",
        "V[A] = B",
        "V.x = A",
        "V[A] += B",
        "V = V, A",
    ],
    *[
        "if A:\n S",
        "if kg.tid():\n S\nelse:\n V = A",
        "while A:\n S",
        "for V in A:\n S",
        "if A:\n S\n return",
    ],
    *["for t in range(kg.tid()):\n S", "for t in (0, 1):\n S\n if A: break", "for t in range(3):\n V = A"],
    *["while True:\n S\n if A: break", "for t in A:\n S\nelse:\n S", "while A:\n continue\nelse:\n S"],
    *["def t(s):\n S\n return A", "if A:\n raise ValueError(B)", "V[A:] = B", "V, t = t, V"],
    *[
        "match A:\n case 0 | 1:\n  S\n case t if B:\n  V = t",
        "match kg.tid():\n case 2:\n  S\n case _:\n  V = A",
    ],
]
_PYTHON = (
    "abs min max round len int float bool sum any all zip enumerate reversed range pow divmod type tuple"
)
_FUNCTIONS = [
    *(f"kg.{n}" for n in kg.__all__ if isinstance(getattr(kg, n), Function | intrinsics.Intrinsic)),
    *(
        f"kg.{n}"
        for n in ["vec2", "vec3i", "mat22", "quat", "u8", "i64", "f64", "vector", "matrix", "sum", "zeros"]
        * 2
    ),
    *(f"math.{name}" for name in dir(math) if name[0] != "_"),
    *[*_PYTHON.split(), "isinstance", "print", "super"] * 3,
]
_TYPES = "float int bool kg.f64 kg.u8 kg.i64 kg.u64 kg.vec2 kg.vec3i kg.mat22 kg.quat kg.vector(17)".split()  # noqa: SIM905


@cache
def programs() -> list[str]:
    """Each kernel of the corpus, after the definitions that it needs."""

    def names(node: ast.AST, context: type) -> set[str]:
        return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}

    def defined(node: ast.stmt) -> set[str]:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            return {node.name, node.name.rpartition("_")[0]}  # A rule goes with its function.
        return names(node, ast.Store)

    body = ast.parse(Path(__file__).with_name("kernels.py").read_text(encoding="utf-8")).body
    found = []
    for kernel in body:
        if isinstance(kernel, ast.FunctionDef) and ast.unparse(kernel.decorator_list) == "kg.kernel":
            needed, kept = names(kernel, ast.Load) | {"TABLE", "WEIGHTS", "GRAVITY", "FIELD"}, [kernel]
            for node in reversed(body):
                if isinstance(node, ast.Import) or (node is not kernel and defined(node) & needed):
                    needed |= names(node, ast.Load)
                    kept.append(node)
            found.append("\n".join(map(ast.unparse, reversed(kept))))
    return found


def _slots(node: ast.AST) -> Iterator[tuple[ast.AST, str, int | None, ast.AST]]:
    """Each node under this one, after its parent, its field and its position in that field."""
    for field, value in ast.iter_fields(node):
        for position, child in enumerate(value) if isinstance(value, list) else [(None, value)]:
            if isinstance(child, ast.AST) and field not in ("decorator_list", "ctx", "annotation", "returns"):
                yield node, field, position, child
                yield from _slots(child)


def _mutate(function: ast.FunctionDef, random: Random) -> None:
    slots = [slot for slot in _slots(function) if slot[1] not in ("defaults", "kw_defaults")]
    nodes = [slot[-1] for slot in slots]
    variables = [
        n.arg if isinstance(n, ast.arg) else n.id for n in nodes if isinstance(n, ast.arg | ast.Name)
    ]
    reads = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Load) or isinstance(n, ast.Call)]

    def pick(choices: str) -> str:
        return random.choice(choices.strip().replace("\n", ";").split(";")).strip()

    def operand() -> ast.AST:
        own = random.random() < 0.5 and reads
        if random.random() < 0.25:
            return ast.Name(random.choice(variables), ast.Load())
        return copy.deepcopy(random.choice(reads)) if own else ast.parse(pick(_ATOMS), mode="eval").body

    def filled(template: str, old: ast.AST) -> ast.stmt:
        class Filler(ast.NodeTransformer):
            def visit_Expr(self, node: ast.Expr) -> ast.AST:
                return copy.deepcopy(old) if ast.unparse(node) == "S" else self.generic_visit(node)

            def visit_Name(self, node: ast.Name) -> ast.AST:
                if node.id == "A" and isinstance(old, ast.expr) and random.random() < 0.7:
                    return copy.deepcopy(old)
                if node.id in "FV":
                    return ast.Name(random.choice(_FUNCTIONS if node.id == "F" else variables), node.ctx)
                return operand() if node.id in "AB" else node

        return Filler().visit(ast.parse(template).body[0])

    in_body = [slot for slot in slots if not isinstance(slot[-1], ast.arg | ast.arguments)]
    parent, field, position, old = random.choice(in_body if random.random() < 0.6 else slots)
    if isinstance(old, ast.arg):
        dtype = random.choice(_TYPES)
        is_array = old.annotation and "Array" in ast.unparse(old.annotation)
        old.annotation = random.choice([None, *[ast.Name(f"kg.Array[{dtype}]" if is_array else dtype)] * 5])
        return
    if isinstance(old, ast.stmt):
        donor = copy.deepcopy(random.choice([n for n in nodes if isinstance(n, ast.stmt)]))
        made = filled(random.choice(_STATEMENTS), old)
        new = random.choice(
            [[], [old, donor], [made], [made], [made, old], [old, made]][len(function.body) == 1 :]
        )
    elif isinstance(old, ast.operator | ast.cmpop | ast.unaryop | ast.boolop):
        new = [random.choice(type(old).__base__.__subclasses__())()]
    elif not isinstance(old, ast.expr):
        new = []
    elif field == "func":
        new = [ast.Name(random.choice(_FUNCTIONS))]
    else:
        symbol = random.choice(_OPERATORS.split())
        wrapped = filled(random.choice([f"A {symbol} B", *[pick(_WRAPPERS)] * 4]), old).value
        new = random.choice([[operand()], [wrapped], [wrapped], [old, operand()][:: random.choice([1, -1])]])
    if position is None:
        setattr(parent, field, new[0] if new else old)
    else:
        getattr(parent, field)[position : position + 1] = new


def make(random: Random) -> str:
    text = random.choice([random.choice(programs()), programs()[-1]])
    for _ in range(random.choice([1, 1, 1, 2, 2, 3])):
        tree = ast.parse(text)
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        _mutate(random.choice([tree.body[-1], random.choice(functions)]), random)
        try:
            with warnings.catch_warnings(action="ignore"):
                compile(mutant := ast.unparse(ast.fix_missing_locations(tree)), FILENAME, "exec")
        except (SyntaxError, ValueError, AttributeError, IndexError):  # It is no longer Python.
            continue
        text = mutant
    return text + "\n"


def translate(text: str) -> ModuleOp:
    """The IR of the kernel that ends a program."""
    sources.remember(FILENAME, text.splitlines(keepends=True))
    scope = {"__name__": "mutant"}
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        exec(compile(text, FILENAME, "exec"), scope)
        return [*scope.values()][-1].module_from_annotations()


def run(text: str) -> str:
    random = Random(zlib.crc32(text.encode()))
    try:
        module = translate(text)
    except kg.CompileError as error:
        assert error.filename == FILENAME and error.lineno, "the error is not in the user's code"
        return "refused"
    verify(module)
    if random.random() < 0.2:
        module = parse_module(print_module(module, locations=True))
    try:
        pipelines.run(
            random.choice(["prepare,print-footprints", "record", "forward", *["reverse"] * 2]), module
        )
    except (kg.CompileError, kg.GradientError) as error:
        assert error.filename == FILENAME and not error.message.startswith("invalid kernel."), error
        return "not differentiable"
    verify(module)
    if (depth := random.random()) < 0.03:
        to_ptx(module)
    elif depth < 0.2:
        llvm.parse_assembly(to_llvm(module)).verify()
    return "compiled"
