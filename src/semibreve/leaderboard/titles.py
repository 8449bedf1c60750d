"""Display names of methods."""

from collections import Counter
from collections.abc import Iterable, Mapping

from semibreve.core.errors import SemibreveError
from semibreve.core.grouping import group_by
from semibreve.core.paths import BUNDLED
from semibreve.core.plugins import find_plugin_files
from semibreve.planning.method_spec import MethodSpec, read_method
from semibreve.records.schema import Record


def try_read_method(name: str) -> MethodSpec | None:
    """None if the file of the method `name` is missing or invalid, as that of a record's method may be."""
    try:
        return read_method(name)
    except SemibreveError:
        return None


def read_plugins(records: Iterable[Record]) -> dict[str, MethodSpec | None]:
    """The current source of each method in `records`, by name."""
    return {method: try_read_method(method) for method in {record.method for record in records}}


def _get_title(records: list[Record], plugin: MethodSpec | None, *, is_bundled: bool) -> str:
    latest = max(records, key=lambda record: record.ended)
    # A title is outside the source hash, so that of unchanged code is more recent than the record's.
    if plugin and plugin.title and plugin.key == latest.source:
        return plugin.title
    return latest.method_title.strip() or (plugin.title if plugin and is_bundled else "") or latest.method


def resolve_titles(records: Iterable[Record], plugins: Mapping[str, MethodSpec | None]) -> dict[str, str]:
    """Map the name of each method in `records` to a unique display name.

    It is the method's `title`, or else that of the bundled method of its name, or else its name.
    """
    bundled_directory = (BUNDLED / "methods").resolve()
    bundled_names = {
        name for name, path in find_plugin_files("methods").items() if path.parent.resolve() == bundled_directory
    }
    titles = {
        name: _get_title(method_records, plugins[name], is_bundled=name in bundled_names)
        for name, method_records in group_by(records, lambda record: record.method).items()
    }
    counts = Counter(titles.values())
    return {name: title if counts[title] == 1 else f"{title} [{name}]" for name, title in titles.items()}
