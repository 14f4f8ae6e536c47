"""Pictures of Jacobians. Matplotlib is imported only when one is asked for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ZERO_COLOR, NAN_COLOR, INFINITY_COLOR = "white", "black", "limegreen"
_MAX_CELLS = 256
"""The most cells along one side of the picture. With more, a cell could fall between two pixels."""
_LEAST_SHARE = 0.2
"""The least width or height of a block, as a fraction of that of the largest."""


class Jacobians(dict[tuple[int, int], NDArray[Any]]):
    """Matrices by `(input index, output index)`, with the names that those indices stand for."""

    def __init__(self, *blocks: Any) -> None:
        super().__init__(*blocks)
        self.input_names: dict[int, str] = {}
        self.output_names: dict[int, str] = {}


def _require_matplotlib() -> None:
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise ImportError("plotting a Jacobian needs Matplotlib: pip install 'kerngrad[plot]'") from error


def plotter(wanted: bool) -> Callable[[Jacobians, str], None]:
    """The function that shows a result for `plot_jacobians=wanted`. Without Matplotlib, this fails early."""

    def show(jacobians: Jacobians, title: str) -> None:
        if wanted:
            from matplotlib import pyplot

            _draw(pyplot.figure(), jacobians, title)
            pyplot.show()

    if wanted:
        _require_matplotlib()
    return show


def jacobian_plot(jacobians: Mapping[tuple[int, int], Any], title: str | None = None) -> Figure:
    """A figure of the blocks that `jacobian` returned, with outputs down and inputs across.

    Zeros are white, NaNs black and infinities green. The figure is not pyplot's: save it with `savefig`.
    """
    _require_matplotlib()
    from matplotlib.figure import Figure

    return _draw(Figure(), jacobians, title)


def _blocks(jacobians: Any) -> dict[tuple[int, int], NDArray[np.float64]]:
    if not isinstance(jacobians, Mapping):
        raise TypeError(
            f"`jacobians` must be a dict as kg.jacobian returns, not a {type(jacobians).__name__}"
        )
    if not jacobians:
        raise ValueError("`jacobians` has no blocks to plot")
    for key, block in jacobians.items():
        if not isinstance(key, tuple) or len(key) != 2 or np.ndim(block) != 2:
            raise ValueError(
                f"`jacobians` must map (input, output) pairs to matrices, but does not at {key!r}"
            )
    return {key: np.asarray(block, np.float64) for key, block in jacobians.items()}


def _draw(figure: Figure, jacobians: Any, title: str | None) -> Figure:
    from matplotlib import cm, colormaps, colors, patches, ticker

    blocks = _blocks(jacobians)
    widths = {i: block.shape[1] for (i, _), block in sorted(blocks.items())}
    heights = dict(sorted({o: block.shape[0] for (_, o), block in blocks.items()}.items()))
    across, down = _shares(widths), _shares(heights)
    figure.set_size_inches(max(7.5, 1.2 * len(widths)), max(6, 0.9 * len(heights)))
    figure.set_layout_engine("constrained")
    ratios = {"width_ratios": list(across.values()), "height_ratios": list(down.values())}
    grid = figure.subplots(len(heights), len(widths), squeeze=False, gridspec_kw=ratios)

    # Neither half fades to white, so that the smallest entry still differs from a zero.
    shades = np.linspace(0.2, 0.95, 128)
    palette = colors.ListedColormap(np.vstack([colormaps["Blues"](shades[::-1]), colormaps["Reds"](shades)]))
    largest = max(np.abs(block[np.isfinite(block)]).max(initial=0) for block in blocks.values()) or 1.0
    scale = cm.ScalarMappable(colors.Normalize(-largest, largest), palette)

    for row, o in enumerate(heights):
        for column, i in enumerate(widths):
            axes, block = grid[row, column], blocks.get((i, o))
            if block is None or not block.size:
                axes.set_facecolor("0.9")
                note = "not\ncomputed" if block is None else "empty"
                axes.text(
                    0.5, 0.5, note, ha="center", va="center", color="0.4", size=8, transform=axes.transAxes
                )
            else:
                cells = _pooled(_pooled(block, down[o]).T, across[i]).T
                # By sign and not by `scale`, in which a tiny negative entry would round to the middle.
                index = np.nan_to_num(np.abs(cells) / largest, posinf=1) * 127
                picture = palette(np.where(cells < 0, 127 - index.astype(int), 128 + index.astype(int)))
                picture[cells == 0] = colors.to_rgba(ZERO_COLOR)
                picture[np.isnan(cells)] = colors.to_rgba(NAN_COLOR)
                picture[np.isinf(cells)] = colors.to_rgba(INFINITY_COLOR)
                extent = -0.5, block.shape[1] - 0.5, block.shape[0] - 0.5, -0.5
                axes.imshow(picture, aspect="auto", interpolation="nearest", extent=extent)
            axes.set(xlim=(-0.5, max(widths[i], 1) - 0.5), ylim=(max(heights[o], 1) - 0.5, -0.5))
            for axis in axes.xaxis, axes.yaxis:
                axis.set_major_locator(ticker.MaxNLocator("auto", integer=True, min_n_ticks=1))
            axes.set_xlabel(getattr(jacobians, "input_names", {}).get(i, f"input {i}"), parse_math=False)
            axes.set_ylabel(getattr(jacobians, "output_names", {}).get(o, f"output {o}"), parse_math=False)
            axes.label_outer()

    figure.colorbar(scale, ax=grid.ravel().tolist(), shrink=0.8)
    special = {"zero": ZERO_COLOR, "NaN": NAN_COLOR, "infinite": INFINITY_COLOR}
    keys = [patches.Patch(facecolor=color, edgecolor="black", label=name) for name, color in special.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    if title:
        figure.suptitle(title, parse_math=False)
    return figure


def _shares(sizes: dict[int, int]) -> dict[int, float]:
    """The part of the picture that each row or column of blocks takes."""
    least = _LEAST_SHARE * max(1, *sizes.values())
    total = sum(max(size, least) for size in sizes.values())
    return {key: max(size, least) / total for key, size in sizes.items()}


def _pooled(block: NDArray[np.float64], share: float) -> NDArray[np.float64]:
    """`block` with its rows max-pooled to as many as can be seen. A NaN wins over any number."""
    count = max(1, int(_MAX_CELLS * share))
    if len(block) <= count:
        return block
    columns = np.arange(block.shape[1])
    cuts = np.linspace(0, len(block), count + 1).astype(int)[1:-1]
    return np.array([rows[np.abs(rows).argmax(axis=0), columns] for rows in np.split(block, cuts)])
