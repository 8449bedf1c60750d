"""The site's structure: the pages of tracks and corpora, and what the front page shows."""

from collections.abc import Sequence
from dataclasses import dataclass

from semibreve.core.fs import hash_json, slugify
from semibreve.core.grouping import group_by
from semibreve.leaderboard.descriptions import load_descriptions
from semibreve.leaderboard.ranking import Overview
from semibreve.leaderboard.tables import Table
from semibreve.tracks.registry import TRACKS

# A page that embeds tables stops at these sizes, and links to the rest.
MAX_FRONT_PAGE_CELLS = 40
MAX_FRONT_PAGE_TABLES = 3


def get_page_slug(name: str) -> str:
    """Unique for each `name`, even on a case-insensitive file system."""
    return name if slugify(name).lower() == name else f"{slugify(name)}-{hash_json(name)[:8]}"


@dataclass(frozen=True)
class TrackPage:
    name: str
    tables: list[Table]
    overviews: list[Overview]

    @property
    def title(self) -> str:
        return TRACKS[self.name].leaderboard.title or self.name.capitalize()

    @property
    def description(self) -> str:
        return load_descriptions().tracks.get(self.name, "")


def make_track_pages(tables: Sequence[Table], overviews: Sequence[Overview]) -> dict[str, TrackPage]:
    """A page for each track that has a table, by name. An overview of one corpus would repeat its table."""
    tables_by_track = group_by(tables, lambda table: table.first_record.track)
    overviews_by_track = group_by(
        (overview for overview in overviews if len(overview.tables) > 1),
        lambda overview: overview.tables[0].first_record.track,
    )
    return {
        name: TrackPage(name, tables_by_track[name], overviews_by_track.get(name, []))
        for name in TRACKS
        if name in tables_by_track
    }


@dataclass(frozen=True)
class FrontPage:
    """It shows either `overview` or `tables`."""

    overview: Overview | None
    tables: list[Table]
    #: The tables with local runs that it does not show in full, on a site that also has published runs.
    local_tables: list[Table]


def _select_front_tables(tables: Sequence[Table]) -> list[Table]:
    selected = list(tables[:1])
    for table in tables[1:MAX_FRONT_PAGE_TABLES]:
        if sum(len(other.cells) for other in [*selected, table]) <= MAX_FRONT_PAGE_CELLS:
            selected.append(table)
    return selected


def make_front_page(tables: Sequence[Table], overviews: Sequence[Overview], published_keys: set[str]) -> FrontPage:
    """Select the first overview of several corpora, or else the first tables. Those with local runs take precedence."""
    local_tables = [table for table in tables if any(record.key not in published_keys for record in table.records)]
    preferred_tables = local_tables or tables
    preferred_slugs = {table.slug for table in preferred_tables}
    candidates = (
        overview
        for overview in overviews
        if len(overview.tables) > 1 and any(table.slug in preferred_slugs for table in overview.tables)
    )
    overview = next(candidates, None)
    shown_tables = [] if overview else _select_front_tables(preferred_tables)
    shown_slugs = {table.slug for table in shown_tables}
    linked_tables = [table for table in local_tables if table.slug not in shown_slugs] if published_keys else []
    return FrontPage(overview, shown_tables, linked_tables)
