"""`kg.Array`: typed views of buffers, and the host's operations on them. Nothing here launches a kernel.

    array           the class; `operators` declares its operators, which `api/ops/` carries out
    pending         an array whose expression has yet to be evaluated
    creation        `kg.zeros`, `kg.array`, `kg.asarray` and the like
    indexing        the shapes and strides of slices and reshapes; `layouts` has those of "aos" and "soa"
    hostdata        Python and NumPy data on its way in and out
    conversions     refuses implicit conversions that would lose a derivative
    pytree          arrays inside lists, dicts, dataclasses and structs

It may import `language`, `protocol` and `runtime`.
"""
