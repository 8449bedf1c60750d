"""Renders the leaderboard as a static site in `public/`."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import jinja2
from jinja2.bccache import Bucket

from semibreve.core.config import format_settings, format_with_settings
from semibreve.core.formatting import format_count
from semibreve.core.fs import write_text
from semibreve.core.grouping import group_by
from semibreve.core.paths import BUNDLED, PUBLIC
from semibreve.leaderboard import exports, figures, formatting, literature, media, navigation, pages, summaries
from semibreve.leaderboard.cells import OUTDATED, Cell
from semibreve.leaderboard.costs import load_costs
from semibreve.leaderboard.exports import File
from semibreve.leaderboard.figures import Figure
from semibreve.leaderboard.paper import export_paper
from semibreve.leaderboard.ranking import make_overviews
from semibreve.leaderboard.repository import find_repository_url
from semibreve.leaderboard.rows import Row
from semibreve.leaderboard.staging import stage_site
from semibreve.leaderboard.sweeps import find_candidate_cells
from semibreve.leaderboard.tables import Table, make_tables
from semibreve.leaderboard.titles import read_plugins, resolve_titles
from semibreve.planning.run_config import Run
from semibreve.records.locations import INVENTORY, hash_leaderboard_inputs
from semibreve.records.redaction import redact_paths, redact_record
from semibreve.records.selection import Scope, Selection, select_records

TEMPLATE_DIRECTORY = BUNDLED / "site"
MAX_PRINTED_TABLES = 12

log = logging.getLogger(__name__)


class MemoryBytecodeCache(jinja2.BytecodeCache):
    """Compiling the templates takes longer than rendering a small site, so a process does it once."""

    def __init__(self) -> None:
        self.bytecode: dict[str, bytes] = {}

    def load_bytecode(self, bucket: Bucket) -> None:
        bucket.bytecode_from_string(self.bytecode.get(bucket.key, b""))

    def dump_bytecode(self, bucket: Bucket) -> None:
        self.bytecode[bucket.key] = bucket.bytecode_to_string()


BYTECODE_CACHE = MemoryBytecodeCache()


class Site:
    """Renders the files of the site for `selection`. `against` and `with_pdf` apply to the files for a paper."""

    def __init__(
        self,
        selection: Selection,
        *,
        include_user_audio: bool = False,
        is_public: bool = False,
        against: str | None = None,
        with_pdf: bool = False,
    ) -> None:
        self.selection = selection
        self.include_user_audio = include_user_audio
        self.is_public = is_public
        self.against = against
        self.with_pdf = with_pdf
        self.costs = load_costs()
        self.tables = make_tables(selection)
        self.overviews = make_overviews(self.tables)
        self.tracks = navigation.make_track_pages(self.tables, self.overviews)
        self.has_paper_page = any(map(literature.has_paper_corpus, self.tables))
        # Those of a table or an overview can be on several pages.
        self.figures_by_slug: dict[str, list[Figure]] = {}
        self.examples_by_slug: dict[str, list[media.AudioExample]] = {}
        self.templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
            bytecode_cache=BYTECODE_CACHE,
            finalize=_replace_unprintable,
        )
        template_globals = {
            "cost_descriptions": {table.slug: self.costs.describe(table) for table in self.tables},
            "costs": self.costs,
            "examples_by_slug": self.examples_by_slug,
            "figures_by_slug": self.figures_by_slug,
            "format_count": format_count,
            "format_settings": format_settings,
            "format_with_settings": format_with_settings,
            "formatting": formatting,
            "get_page_slug": navigation.get_page_slug,
            "has_paper_page": self.has_paper_page,
            "literature": literature,
            "outdated_caveat": OUTDATED,
            "pages": pages,
            "published_keys": selection.published,
            "redact_paths": redact_paths,
            "repository_url": find_repository_url(),
            "selection": selection,
            "summaries": summaries,
            "tracks": self.tracks,
        }
        self.templates.globals.update(template_globals)

    def _render_page(self, path: str, template: str, **context: Any) -> File:
        return path, self.templates.get_template(template).render(context, root="../" * path.count("/"), path=path)

    def _render_cell_files(self, table: Table, row: Row, cell: Cell) -> Iterator[File]:
        cell_figures = figures.make_cell_figures(cell)
        examples = list(media.load_examples(cell, self.selection.published, include_user_audio=self.include_user_audio))
        yield from _get_media_files(cell_figures, examples)
        yield self._render_page(
            f"cells/{cell.slug}.html",
            "cell.html",
            table=table,
            row=row,
            cell=cell,
            candidates=find_candidate_cells(cell, table.candidate_rows),
            figures=cell_figures,
            examples=examples,
        )

    def _render_table_files(self, table: Table) -> Iterator[File]:
        self.figures_by_slug[table.slug] = figures.make_table_figures(table, self.costs)
        self.examples_by_slug[table.slug] = media.load_table_examples(table)
        yield from _get_media_files(self.figures_by_slug[table.slug], self.examples_by_slug[table.slug])
        yield self._render_page(f"tables/{table.slug}.html", "table.html", table=table)
        yield from exports.export_table(table, f"tables/{table.slug}", self.costs)
        for row in [*table.rows, *table.candidate_rows]:
            for cell in row.cells.values():
                yield from self._render_cell_files(table, row, cell)

    def _render_track_files(self, track: navigation.TrackPage) -> Iterator[File]:
        for overview in track.overviews:
            self.figures_by_slug[overview.slug] = figures.make_overview_figures(overview, self.costs)
            yield from _get_media_files(self.figures_by_slug[overview.slug])
        yield self._render_page(f"tracks/{track.name}.html", "track.html", track=track)

    def _render_method_files(self) -> Iterator[File]:
        table_rows = ((table, row) for table in self.tables for row in table.rows)
        methods = [
            pages.make_method_page(name, rows, is_public=self.is_public)
            for name, rows in group_by(table_rows, lambda pair: pair[1].record.method).items()
        ]
        for method in methods:
            yield self._render_page(
                f"methods/{navigation.get_page_slug(method.name)}.html", "method.html", method=method
            )
        methods_by_track = group_by(methods, lambda method: method.rows[0][1].record.track)
        yield self._render_page("methods.html", "methods.html", methods_by_track=methods_by_track)

    def _render_paper_page_files(self) -> Iterator[File]:
        reproductions = list(filter(literature.is_reproduction, self.tables))
        paper_figures = figures.make_paper_figures(reproductions, self.costs)
        yield from _get_media_files(paper_figures)
        comparisons = literature.compare_with_reproduced_paper(reproductions)
        yield self._render_page("paper.html", "paper.html", comparisons=comparisons, figures=paper_figures)

    def _render_pending_page(self) -> File:
        records = [gap.record for backlog in self.selection.pending.backlogs for gap in backlog.gaps]
        titles = resolve_titles(records, read_plugins(records))
        return self._render_page("pending.html", "pending.html", pending_titles=titles)

    def _render_front_page(self) -> File:
        front_page = navigation.make_front_page(self.tables, self.overviews, self.selection.published)
        return self._render_page("index.html", "index.html", front_page=front_page)

    def render_files(self) -> Iterator[File]:
        yield "results.csv", exports.to_csv(exports.make_results_frame(self.selection))
        yield "unscored.csv", exports.to_csv(exports.make_results_frame(self.selection, scored=False))
        yield from ((name, (TEMPLATE_DIRECTORY / name).read_text("utf-8")) for name in ("board.css", "board.js"))
        for table in self.tables:
            yield from self._render_table_files(table)
        for track in self.tracks.values():
            yield from self._render_track_files(track)
        tables_by_corpus = group_by(self.tables, lambda table: table.first_record.dataset)
        for name, tables in tables_by_corpus.items():
            yield self._render_page(f"corpora/{navigation.get_page_slug(name)}.html", "corpus.html", tables=tables)
        yield from self._render_method_files()
        if self.has_paper_page:
            yield from self._render_paper_page_files()
        paper_files = dict(export_paper(self.tables, self.costs, against=self.against, with_pdf=self.with_pdf))
        yield from paper_files.items()
        yield self._render_page(
            "contents.html", "contents.html", tables_by_corpus=tables_by_corpus, paper_paths=list(paper_files)
        )
        if self.selection.pending.backlogs:
            yield self._render_pending_page()
        yield self._render_front_page()


def _get_media_files(page_figures: Iterable[Figure], examples: Iterable[media.AudioExample] = ()) -> Iterator[File]:
    for figure in page_figures:
        yield from figure.files
    for example in examples:
        yield f"{example.path}.wav", example.wav
        yield f"{example.path}.png", example.spectrogram_png


def _replace_unprintable(value: object) -> object:
    """Replace control characters, which XML cannot represent."""
    if type(value) is str and not value.isprintable():
        return "".join(char if char.isprintable() or char in "\n\t" else "\N{REPLACEMENT CHARACTER}" for char in value)
    return value


def write_site(
    planned: Sequence[Run] = (),
    scope: Scope = "all",
    *,
    include_user_audio: bool = False,
    against: str | None = None,
    with_pdf: bool = False,
) -> None:
    """Build the site from the records in `scope`, and replace `public/` with it.

    Tables restricted to the `planned` runs are also exported, for the terminal summary. `include_user_audio` adds
    audio examples from the user's own datasets. In the files for a paper, `against` names the row that gains are
    measured from, and `with_pdf` adds the figures as PDF.
    """
    with stage_site() as directory:
        has_default_options = scope == "all" and not (include_user_audio or against or with_pdf)
        fingerprint = hash_leaderboard_inputs(planned) if has_default_options else ""
        selection = select_records(planned, scope)
        if scope == "published":
            selection = replace(selection, records=list(map(redact_record, selection.records)))
        site = Site(
            selection,
            include_user_audio=include_user_audio,
            is_public=scope == "published",
            against=against,
            with_pdf=with_pdf,
        )
        for problem in [*selection.problems, *site.costs.problems]:
            log.warning("Excluded from the leaderboard: %s", problem)
        suite_tables = {f"tables/{table.slug}-suite": table for table in make_tables(selection.restrict_to(planned))}
        suite_files = (
            file for stem, table in suite_tables.items() for file in exports.export_table(table, stem, site.costs)
        )
        file_names = []
        for name, content in chain(site.render_files(), suite_files):
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode(errors="replace"))
            file_names.append(name)
        printed_tables = islice(suite_tables.items(), MAX_PRINTED_TABLES)
        texts = [exports.to_text(table, PUBLIC / f"{stem}.tex", site.costs) for stem, table in printed_tables]
        write_text(
            directory / INVENTORY, json.dumps({"fingerprint": fingerprint, "files": file_names, "tables": texts})
        )
