"""Renders a drawing as a PDF file. Import this module only on request: matplotlib is slow to load."""

import io
import warnings

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from matplotlib.patches import Rectangle as RectanglePatch
from PIL import Image

from semibreve.leaderboard.drawing import (
    FONT_SIZE,
    FOREGROUND,
    Bitmap,
    Drawing,
    Line,
    Marker,
    Rectangle,
    Shape,
    Text,
    replace_unprintable,
)

PIXELS_PER_INCH = 100
POINTS_PER_PIXEL = 72 / PIXELS_PER_INCH
ALIGNMENTS = {"start": "left", "middle": "center", "end": "right"}


def _add_shape(axes: Axes, shape: Shape, zorder: int) -> None:
    color = getattr(shape, "color", FOREGROUND)
    color = "black" if color == FOREGROUND else color
    match shape:
        case Text(x, y, content, anchor):
            font_size = FONT_SIZE * POINTS_PER_PIXEL
            text = replace_unprintable(content)
            axes.text(x, y, text, ha=ALIGNMENTS[anchor], fontsize=font_size, parse_math=False, zorder=zorder)
        case Line(points, _, width, opacity, dashes):
            axes.plot(
                *zip(*points, strict=True),
                color=color,
                alpha=opacity,
                linewidth=width * POINTS_PER_PIXEL,
                # matplotlib measures dashes in line widths.
                linestyle=(0, [length / width for length in dashes]) if dashes else "-",
                solid_capstyle="butt",
                zorder=zorder,
            )
        case Marker(x, y, _, radius):
            axes.add_patch(Circle((x, y), radius, facecolor=color, zorder=zorder))
        case Rectangle(x, y, width, height, _):
            axes.add_patch(RectanglePatch((x, y), width, height, facecolor=color, zorder=zorder))
        case Bitmap(x, y, width, height, png):
            pixels = np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))
            axes.imshow(
                pixels, extent=(x, x + width, y + height, y), aspect="auto", interpolation="none", zorder=zorder
            )


def to_pdf(drawing: Drawing, title: str) -> bytes:
    """Return vector graphics with embedded TrueType fonts, which publishers require. Equal input gives equal bytes."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        # A user's matplotlibrc could select another font, or have LaTeX interpret the text.
        matplotlib.rcdefaults()
        matplotlib.rcParams["pdf.fonttype"] = 42
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = Figure((drawing.width / PIXELS_PER_INCH, drawing.height / PIXELS_PER_INCH))
        axes = figure.add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        for zorder, shape in enumerate(drawing.shapes):
            _add_shape(axes, shape, zorder)
        axes.set(xlim=(0, drawing.width), ylim=(drawing.height, 0))
        metadata = {"Title": replace_unprintable(title), "CreationDate": None}
        figure.savefig(buffer := io.BytesIO(), format="pdf", metadata=metadata)
    return buffer.getvalue()
