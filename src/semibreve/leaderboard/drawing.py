"""The shapes of a laid-out plot, in pixels from the top left corner, and their serialisation as SVG."""

import base64
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from html import escape
from typing import Literal, NamedTuple

FONT_SIZE = 12
LINE_HEIGHT = 15
#: Stands for the text colour, which follows the page's colour scheme. A file has `FOREGROUND_ON_WHITE` instead.
FOREGROUND = "currentColor"
FOREGROUND_ON_WHITE = "#1d2330"
GREY = "#7b8496"
#: Okabe and Ito's colours, which readers with colour vision deficiency can distinguish.
COLORS = ("#0f7fc0", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
# Upper bounds in em, for DejaVu Sans: matplotlib's font, and the widest that a browser is likely to select.
CHARACTER_WIDTHS = {
    **dict.fromkeys("ijlI.,:;'| ", 0.33),
    **dict.fromkeys("frt()[]-/!", 0.41),
    **dict.fromkeys("cszvxyk_LFT", 0.6),
    **dict.fromkeys("w=+<>×\N{MINUS SIGN}±&#~^", 0.85),
    **dict.fromkeys("mMW%@", 1.0),
}

type Point = tuple[float, float]


class Line(NamedTuple):
    points: Sequence[Point]
    color: str = FOREGROUND
    width: float = 1
    opacity: float = 1
    #: Alternating lengths of dashes and gaps.
    dashes: Sequence[float] = ()


class Marker(NamedTuple):
    x: float
    y: float
    color: str
    radius: float = 3.5


class Rectangle(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    color: str


class Text(NamedTuple):
    x: float
    #: Of the baseline.
    y: float
    content: str
    anchor: Literal["start", "middle", "end"] = "start"


class Bitmap(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    png: bytes


type Shape = Line | Marker | Rectangle | Text | Bitmap


@dataclass
class Drawing:
    width: float
    height: float = 0
    #: In painting order.
    shapes: list[Shape] = field(default_factory=list)

    def add_paragraph(
        self, text: str, x: float = 0, anchor: Literal["start", "middle"] = "start", hanging_indent: float = 0
    ) -> None:
        """Append `text` below the drawing, wrapped to fit on each side of `x` that `anchor` uses."""
        max_width = self.width - x if anchor == "start" else 2 * min(x, self.width - x)
        lines = wrap_text(text, max_width)
        for index, line in enumerate(lines if len(lines) == 1 else wrap_text(text, max_width - hanging_indent)):
            self.height += LINE_HEIGHT
            self.shapes.append(Text(x + (hanging_indent if index else 0), self.height - 3, line, anchor))


def replace_unprintable(text: str) -> str:
    """XML cannot represent control characters."""
    return text if text.isprintable() else "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)


def _get_character_width(character: str) -> float:
    if character in CHARACTER_WIDTHS:
        return CHARACTER_WIDTHS[character]
    if unicodedata.east_asian_width(character) in "WF" or not character.isprintable():
        return 1.05
    return 0.76 if character.isupper() else 0.635


@lru_cache(maxsize=4096)
def estimate_text_width(text: str) -> float:
    return FONT_SIZE * sum(map(_get_character_width, text))


def _split_word(word: str, max_width: float) -> Iterator[str]:
    """Split a word that is wider than `max_width`, after a punctuation mark if there is one."""
    start = 0
    width = 0.0
    for index, character in enumerate(word):
        width += FONT_SIZE * _get_character_width(character)
        if width > max_width and index > start:
            end = max(word.rfind(mark, start + 1, index) for mark in "_-=/") + 1 or index
            yield word[start:end]
            start = end
            width = estimate_text_width(word[start : index + 1])
    yield word[start:]


def wrap_text(text: str, max_width: float) -> list[str]:
    """Break `text` into lines of at most `max_width` pixels. No character is dropped, other than white space."""
    if estimate_text_width(text) <= max_width:
        return [" ".join(text.split())]
    lines: list[str] = []
    for word in text.split():
        if lines and estimate_text_width(f"{lines[-1]} {word}") <= max_width:
            lines[-1] += f" {word}"
        else:
            lines += _split_word(word, max_width)
    return lines


def _format_shape(shape: Shape, foreground: str) -> str:
    color = getattr(shape, "color", FOREGROUND)
    color = foreground if color == FOREGROUND else color
    match shape:
        case Text(x, y, content, anchor):
            attribute = "" if anchor == "start" else f' text-anchor="{anchor}"'
            return f'<text x="{x:.1f}" y="{y:.1f}"{attribute}>{escape(replace_unprintable(content))}</text>'
        case Line(points, _, width, opacity, dashes):
            coordinates = " ".join([f"{x:.1f},{y:.1f}" for x, y in points])
            attributes = "" if width == 1 else f' stroke-width="{width}"'
            attributes += "" if opacity == 1 else f' stroke-opacity="{opacity}"'
            attributes += f' stroke-dasharray="{" ".join(map(str, dashes))}"' if dashes else ""
            return f'<polyline points="{coordinates}" fill="none" stroke="{color}"{attributes}/>'
        case Marker(x, y, _, radius):
            return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius}" fill="{color}"/>'
        case Rectangle(x, y, width, height, _):
            return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{color}"/>'
        case Bitmap(x, y, width, height, png):
            return (
                f'<image x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" preserveAspectRatio="none" '
                f'href="data:image/png;base64,{base64.b64encode(png).decode()}"/>'
            )


def _format_svg(drawing: Drawing, title: str, foreground: str, attributes: str, background: str) -> str:
    width = round(drawing.width)
    height = round(drawing.height)
    return "\n".join(
        [
            f'<svg {attributes} width="{width}" height="{height}" viewBox="0 0 {width} {height}" role="img" '
            f'font-family="Helvetica, Arial, sans-serif" font-size="{FONT_SIZE}" fill="{foreground}">',
            f"<title>{escape(replace_unprintable(title))}</title>{background}",
            *(_format_shape(shape, foreground) for shape in drawing.shapes),
            "</svg>\n",
        ]
    )


def to_inline_svg(drawing: Drawing, title: str, css_class: str) -> str:
    """An element for an HTML page, whose text and axes take the page's text colour."""
    return _format_svg(drawing, title, FOREGROUND, f'class="{css_class}"', "")


def to_svg_file(drawing: Drawing, title: str) -> str:
    """A standalone file on white. It has no CSS, which vector editors and converters support only in part."""
    background = '<rect width="100%" height="100%" fill="#ffffff"/>'
    return _format_svg(drawing, title, FOREGROUND_ON_WHITE, 'xmlns="http://www.w3.org/2000/svg"', background)
