"""What the Markdown and LaTeX exports share: escaping, and the notation for scores and their footnotes."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from string import ascii_lowercase as LETTERS

from semibreve.leaderboard import formatting
from semibreve.leaderboard.cells import Cell
from semibreve.leaderboard.tables import Table

LATEX_SPECIALS = {character: f"\\{character}" for character in "&%$#_"} | {
    # BibTeX counts escaped braces too.
    "{": r"\textbraceleft{}",
    "}": r"\textbraceright{}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "“": "``",
    "”": "''",
    "’": "'",
    "±": r"$\pm$",
    formatting.MINUS: "$-$",
}


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#!$]", r"\\\g<0>", " ".join(text.split()))


def escape_latex(text: str) -> str:
    """pdfLaTeX fails on a character that its fonts lack, so one outside Latin-1's letters becomes its code point."""
    return "".join(
        LATEX_SPECIALS.get(character)
        or (character if " " <= character <= "~" or "À" <= character <= "ÿ" else f"(U+{ord(character):04X})")
        for character in " ".join(text.split())
    )


@dataclass(frozen=True)
class MarkupStyle:
    """An output format's escape function, and its notation."""

    escape: Callable[[str], str]
    dagger: str
    #: Format strings for the best score, for footnote letters, and for all the marks after a number.
    best: str
    footnote: str
    marks: str

    def append_marks(self, text: str, marks: str) -> str:
        return text + self.marks.format(marks) if marks else text

    def format_score(self, cell: Cell, footnote_marks: str = "") -> str:
        score = self.escape(formatting.format_score(cell))
        dagger = self.dagger if cell.is_tied and not cell.is_best else ""
        return self.append_marks(self.best.format(score) if cell.is_best else score, dagger + footnote_marks)


MARKDOWN = MarkupStyle(escape_markdown, " †", "**{}**", " ({})", "{}")
# Marks take no width, so that the digits of a column stay aligned.
LATEX = MarkupStyle(escape_latex, r"$^\dagger$", r"\textbf{{{}}}", r"\textsuperscript{{{}}}", r"\rlap{{{}}}")


@dataclass
class Footnotes:
    """Assigns a letter to each distinct caveat of an exported table."""

    style: MarkupStyle
    letters: dict[str, str] = field(default_factory=dict)

    def add_marks(self, table: Table, cell: Cell) -> str:
        """Register the caveats of `cell`, and return their marks."""
        caveats = table.get_caveats(cell)
        if cell.all_runs and cell.metric == table.primary_metric:
            caveats.append(formatting.format_all_runs(cell))
        for caveat in caveats:
            cycle, index = divmod(len(self.letters), len(LETTERS))
            self.letters.setdefault(caveat, LETTERS[index] * (1 + cycle))
        marks = ",".join(sorted(self.letters[caveat] for caveat in caveats))
        return self.style.footnote.format(marks) if marks else ""

    @property
    def sentences(self) -> list[str]:
        """Not escaped."""
        return [f"({letter}) {caveat[0].upper()}{caveat[1:]}." for caveat, letter in self.letters.items()]
