"""Fit a picture with Fourier features and a small network, which runs whole in each thread of one kernel.

The layers are written with `@`, for one pixel. The compiler turns the threads' products with the weights
that they share into matrix products, and so too the weights' gradients.

    python examples/neural_image.py [--image photo.jpg] [--steps 1500] [--output build/neural_image.png]
"""

import argparse
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from tqdm import trange

import kerngrad as kg

WAVES, WIDTH = 32, 64
LAYERS = [(WIDTH, 2 * WAVES), (WIDTH, WIDTH), (WIDTH, WIDTH), (3, WIDTH)]  # outputs and inputs
CYCLES = 6  # across the picture, of a typical wave
BATCH = 8192


def color_at(point, frequencies, layers):
    """The network's colour at a point of the unit square."""
    phases = frequencies[()] @ point
    hidden = kg.vector(2 * WAVES)(0.0)
    hidden[:WAVES], hidden[WAVES:] = kg.sin(phases), kg.cos(phases)
    for weights, bias in layers[:-1]:
        hidden = kg.max(weights[()] @ hidden + bias[()], 0.0)
    weights, bias = layers[-1]
    return kg.sigmoid(weights[()] @ hidden + bias[()])


def center(pixel, image):
    return (kg.vec2(pixel) + 0.5) / max(image.shape)


@kg.kernel
def compare(frequencies, layers, target: kg.Array[kg.vec3], loss: kg.Array[float]):
    """Add up the mean squared error. Each thread takes a random pixel."""
    pixel = kg.vec2i(*(kg.random() * extent for extent in target.shape))
    error = color_at(center(pixel, target), frequencies, layers) - target[pixel]
    loss[()] += kg.length_sq(error) / (3 * BATCH)


@kg.kernel
def render(frequencies, layers, image: kg.Array[kg.vec3]):
    i, j = kg.tid()
    image[i, j] = color_at(center(kg.vec2i(i, j), image), frequencies, layers)


def fit(target, steps):
    """Train a network on a picture, and give its pictures after a few of the steps, by step."""
    random = np.random.default_rng(0)
    frequencies = kg.array(random.normal(0, 2 * math.pi * CYCLES, (WAVES, 2)), kg.matrix((WAVES, 2)))
    layers = tuple(
        (
            kg.array(random.normal(0, (2 / shape[1]) ** 0.5, shape), kg.matrix(shape), requires_grad=True),
            kg.zeros((), kg.vector(shape[0]), requires_grad=True),
        )
        for shape in LAYERS
    )
    optimizer = kg.optim.Adam([part for layer in layers for part in layer])
    pictures, progress = {}, trange(1, steps + 1, desc="Fitting", unit="step")
    for step in progress:
        with kg.Tape() as tape:
            compare[BATCH](frequencies, layers, target, loss := kg.zeros(()))
        tape.backward(loss)
        optimizer.lr = 0.01 * (1 - step / (steps + 1))
        optimizer.step()
        tape.zero()
        progress.set_postfix(psnr=f"{decibels(loss.item()):.1f} dB", refresh=False)
        if step in (steps // 50, steps):
            render[target.shape](frequencies, layers, image := kg.empty_like(target))
            pictures[step] = image.numpy()
    return pictures


def decibels(squared_error):
    """The peak signal-to-noise ratio."""
    return -10 * math.log10(max(squared_error, 1e-12))


# The pictures

PIXELS = 256  # to the longer side


def basins():
    """A picture with detail at all scales: which root of z ** 5 = 1 Newton's method finds, and how soon."""
    x = np.linspace(-1.4, 1.4, 2 * PIXELS)
    z, trips = x + 1j * x[:, None], 0
    for _ in range(30):
        z -= (z**5 - 1) / (5 * z**4)
        trips += np.minimum(abs(z**5 - 1), 1)
    hues = 0.55 + 0.45 * np.cos(np.angle(z)[..., None] + np.array([0, 2, 4]))
    return Image.fromarray(np.uint8(255 * hues * np.exp(-trips / 14)[..., None]))


def draw(title, colors):
    pixels = np.uint8(255 * colors + 0.5)
    picture = Image.fromarray(np.pad(pixels, [(24, 2), (2, 2), (0, 0)], constant_values=50))
    ImageDraw.Draw(picture).text((6, 4), title, fill="white", font=ImageFont.load_default(size=13))
    return picture


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1, ...")
    parser.add_argument("--image", type=Path, help="the picture to fit, in place of a fractal")
    parser.add_argument("--steps", type=int, default=1500, help="of the optimizer")
    parser.add_argument("--output", type=Path, default=Path("build/neural_image.png"))
    options = parser.parse_args()
    if options.output.suffix != ".png":
        parser.error("--output must end in .png")
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        kg.set_device(options.device)
        picture = ImageOps.exif_transpose(Image.open(options.image)) if options.image else basins()
    except (kg.DeviceError, OSError, ValueError) as error:
        parser.error(str(error))

    picture.thumbnail((PIXELS, PIXELS))
    target = np.asarray(picture.convert("RGB")) / 255
    panels = []
    for step, colors in fit(kg.array(target, kg.vec3), options.steps).items():
        print(title := f"Step {step}: {decibels(np.mean((colors - target) ** 2)):.1f} dB")
        panels.append(draw(title, colors))
    options.output.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.hstack([*panels, draw("The target", target)])).save(options.output)
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
