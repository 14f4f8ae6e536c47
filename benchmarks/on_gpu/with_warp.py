"""Moves Warp's workloads to the GPU, by replacing the helpers in which they name the CPU."""

import sys

import warp as wp
import with_warp

DEVICE = "cuda"
_closures = with_warp.closures


def array(values, dtype=float, grad=False):
    return wp.array(values, dtype=dtype, device=DEVICE, requires_grad=grad)


def zeros(shape, dtype=float, grad=True):
    return wp.zeros(shape, dtype=dtype, device=DEVICE, requires_grad=grad)


def launch(kernel, dim, *args, **options):
    wp.launch(kernel, dim, args, device=DEVICE, **options)


def closures(simulate, wrt, capture=True):
    """As on the CPU, but each call waits for the device, as kerngrad's do."""

    def waiting(function):
        graph = result = None

        def call():
            nonlocal graph, result
            if graph is None:
                result = function()  # This also loads the kernels, ahead of the capture.
                if capture:
                    with wp.ScopedCapture(device=DEVICE) as recording:
                        function()
                    graph = recording.graph
            else:
                wp.capture_launch(graph)
            wp.synchronize_device(DEVICE)
            return result

        return call

    return tuple(map(waiting, _closures(simulate, wrt, capture=False)))


# The file in `wide` has already imported the helpers by name.
for module in [module for name, module in sys.modules.items() if name.endswith("with_warp")]:
    vars(module).update(array=array, zeros=zeros, launch=launch, closures=closures)
