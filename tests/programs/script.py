"""A program is a Python script, which both kerngrad and the oracle run."""

import ast
from typing import NamedTuple

_PRELUDE = '''
real = kg.f{bits}
vec3 = kg.vector(3, real)
observed = []
graphs = []

def data(seed, *shape):
    return np.random.RandomState(seed).uniform(-1, 1, shape).astype(np.float32).astype(np.float{bits})

def integers(seed, *shape):
    return np.random.RandomState(seed).randint(0, 12, shape).astype(np.int32)

def permutation(seed, *shape):
    return np.random.RandomState(seed).permutation(*shape).astype(np.int32)

def follow(array):
    """Show the oracle which of the colliding writes won."""
    observed.append(kg.detach(array) if graphs else array.numpy())

def replayed(changes):
    """Go through a loop's body twice: in a graph's block, and as a replay after some arrays have changed."""
    graphs.append(kg.Graph())
    with graphs[0]:
        yield
    observed[:] = [each.numpy() for each in observed] + observed
    for array, values in changes.items():
        array.assign(values)
    graphs[0].replay()

def witness(threads):
    """An array that shows the oracle what each thread's atomics returned: how many, and then each."""
    observed.append(kg.zeros((threads, 32), int))
    return observed[-1]

@kg.func
def noted(seen, me, old):
    seen[me, 0] += 1
    seen[me, seen[me, 0]] = old
    return old

@kg.func
def bend(x):
    return x / kg.sqrt(1.0 + x * x)

@kg.func
def like(a, b):
    """Exactly the value of a, with the derivative of b."""
    return kg.detach(a) + (b - kg.detach(b))

@kg.kernel
def weigh(x: kg.Array[float], loss: kg.Array[float]):
    i = kg.tid()
    loss[()] += bend(x[i] + float(i % 7) * 0.125)

@kg.kernel
def weigh_tensors(x, loss: kg.Array[float]):
    i = kg.tid()
    loss[()] += 0.125 * kg.sum(kg.sin(x[i] + float(i % 7) * 0.125))

def inner(pairs):
    return sum(np.sum(array.numpy().astype(np.float64) * weights) for array, weights in pairs.items())

def nested_hvp(function, inputs, vectors, outer, checkpoint):
    """What kg.hvp gives, as the derivative of an inner tape's gradient in an outer block."""
    forward = outer == "forward"
    with kg.FwdMode(param=inputs, seed=vectors) if forward else kg.Tape(checkpoint=outer != "tape") as block:
        with kg.Tape(checkpoint=checkpoint) as tape:
            before = [array.copy() for array in inputs]
            loss = function(*inputs)
        gradients = tape.gradient(loss, inputs)
    if not forward:
        block.backward(grads=dict(zip(gradients, vectors)))
    products = kg.get_dual(gradients) if forward else kg.get_grad(inputs)
    kg.zero_grad(inputs)
    for array, values in zip(inputs, before):
        array.assign(values)
    return products

@kg.struct
class Particle:
    pos: kg.vec3
    mass: float

    @kg.func
    def absorb(self, amount):
        self.mass += amount

    @kg.func
    def drift(self, step):
        self.pos.y += step * bend(self.mass)
        if step < -0.25:
            return self.pos.y
        self.absorb(0.25 * step * self.pos.x)
        self.pos.x = bend(self.pos.z + step)
        return self.mass

particle = Particle.astype(real)
'''

IMPORTS = "import numpy as np\n\nimport kerngrad as kg\n\n"


class Script(NamedTuple):
    """What counts is each array and number that has a name when it ends, with its derivatives."""

    body: str
    bits: int
    """The width of its floats."""
    deterministic: bool = False
    """Whether it runs under `kg.set_deterministic(True)`, and so must give what threads in order would."""

    def text(self) -> str:
        """It expects `np` and `kg`. A kernel's line is the same in all of a program's scripts."""
        return _PRELUDE.format(bits=self.bits) + self.body + "\n"

    def short_text(self) -> str:
        """With only as much of the prelude as it uses."""
        wanted, kept = names_read(ast.parse(self.body)), []
        for statement in reversed(ast.parse(_PRELUDE.format(bits=self.bits)).body):
            if name_defined(statement) in wanted:
                wanted |= names_read(statement)
                kept.insert(0, statement)
        return ast.unparse(ast.Module(kept, [])) + "\n\n" + self.body + "\n"


def names_read(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and type(node.ctx) is ast.Load}


def device_functions(tree: ast.Module) -> list[ast.FunctionDef]:
    """The kernels, the funcs and methods, and the plain functions that those call, in their order."""
    members = (each.body if isinstance(each, ast.ClassDef) else [each] for each in tree.body)
    found, called = [], set()
    for each in reversed([statement for statements in members for statement in statements]):
        if isinstance(each, ast.FunctionDef) and (each.decorator_list or each.name in called):
            found.insert(0, each)
            called |= names_read(each)
    return found


def name_defined(statement: ast.stmt) -> str | None:
    match statement:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Assign([ast.Name(name)]):
            return name
    return None
