"""BibTeX entries from the citations in plugins. An entry holds only what its citation states."""

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from semibreve.core.fs import hash_json
from semibreve.leaderboard.markup import escape_latex
from semibreve.leaderboard.rows import Row
from semibreve.leaderboard.titles import try_read_method
from semibreve.records.redaction import redact_paths

AUTHOR = r"(?:[^\W\d_a-z]\.[ -]?)+ ?(?:[^\W\d_][\w'’-]* )*?[^\W\d_][\w'’-]*"
#: As in `A. Tarvainen and H. Valpola, "Mean teachers are better role models", NeurIPS 2017.`
CITATION = re.compile(
    rf"(?P<authors>{AUTHOR}(?:(?:, and |, | and ){AUTHOR})*(?: et al\.)?), "
    r'"(?P<title>[^"]+)"(?:, (?P<venue>[^"]*?),? ?(?P<year>(?:19|20)\d\d)\b)?'
)
MAX_CITATION_LENGTH = 1000


def _normalise(text: str) -> str:
    return " ".join(redact_paths(text).split())[:MAX_CITATION_LENGTH]


@dataclass
class Bibliography:
    #: Each entry's fields, already escaped, by its key.
    entries: dict[str, dict[str, str]] = field(default_factory=dict)

    def _add_entry(self, key: str, fields: dict[str, str]) -> str:
        """Two citations of one work may differ by a subtitle, which is kept. Another work gets another key."""
        shorter, longer = sorted([self.entries.get(key, fields), fields], key=lambda entry: len(entry.get("title", "")))
        if longer | {"title": longer.get("title", "").partition(":")[0] + "}"} == shorter:
            fields = longer
        elif shorter != longer:
            key += f"-{hash_json(fields)[:6]}"
        self.entries[key] = fields
        return key

    def _add_match(self, match: re.Match[str]) -> str:
        """The key is the first author's surname, the year and the title's first word, as in `sohn2020fixmatch`."""
        authors = re.split(r", and |, | and ", match["authors"].replace(" et al.", " and others"))
        words = [word for word in match["title"].split() if word.lower() not in {"a", "an", "the"}] or [""]
        key = re.sub(r"[^a-z0-9]", "", f"{authors[0].split()[-1]}{match['year'] or ''}{words[0]}".lower())
        fields = {
            "author": escape_latex(" and ".join(authors)),
            # Braces preserve its capitalisation.
            "title": f"{{{escape_latex(match['title'])}}}",
            "howpublished": escape_latex(match["venue"] or ""),
            "year": match["year"] or "",
        }
        return self._add_entry(key or "reference", {name: value for name, value in fields.items() if value})

    def add_corpus(self, citation: str) -> list[str]:
        """Add each work that `citation` names, or else its whole text, and return the keys."""
        text = _normalise(citation)
        keys = [self._add_match(match) for match in CITATION.finditer(text)]
        if text and not keys:
            key = f"corpus-{hash_json(text)[:6]}"
            keys.append(self._add_entry(key, {"key": key, "note": escape_latex(text.removesuffix("."))}))
        return keys

    def add_methods(self, rows: Iterable[Row]) -> dict[str, str]:
        """Add the work that each method's docstring starts with, and return the keys by method name."""
        keys = {}
        for name, row in {row.record.method: row for row in rows}.items():
            plugin = try_read_method(name)
            # A local file of the same name may be an unrelated method.
            if plugin and (plugin.key == row.record.source or (plugin.title and row.title.startswith(plugin.title))):
                docstring = ast.get_docstring(ast.parse(plugin.sources[name])) or ""
                if match := CITATION.match(_normalise(docstring).removeprefix("After ")):
                    keys[name] = self._add_match(match)
        return keys

    def to_bibtex(self) -> str:
        """A citation does not say whether its venue is a conference or a journal, so every entry is `@misc`."""
        return "\n".join(
            f"@misc{{{key},\n" + "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items()) + "}\n"
            for key, fields in sorted(self.entries.items())
        )
