import kerngrad as kg


def energy(v):
    return kg.dot(v, v)


@kg.kernel
def layer(w: kg.Array[kg.matrix((20, 2))], x: kg.Array[kg.vec2], loss: kg.Array[float]):
    point = x[kg.tid()]
    hidden = w[()] @ point
    loss[()] += energy(hidden)
