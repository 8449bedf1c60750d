"""Converting any exception from a run or its plugins into one error message."""

from collections.abc import Iterable, Mapping

from semibreve.core.errors import SemibreveError, format_os_error
from semibreve.core.plugins import format_plugin_error
from semibreve.training.hardware import is_out_of_memory


def describe_failure(error: BaseException, plugin_modules: Mapping[str, Iterable[str]]) -> str:
    """Format `error`, prefixed by the plugin's file and line. `plugin_modules` lists module names by plugin kind."""
    if isinstance(error, SemibreveError):
        return str(error)
    if is_out_of_memory(error):
        return "The process ran out of memory. Lower batch_size, or train fewer runs concurrently."
    if isinstance(error, SystemExit):
        argument = "" if error.code is None else repr(error.code)
        error = SystemExit(f"sys.exit({argument}) was called during the run.").with_traceback(error.__traceback__)
    message = format_plugin_error(error, **plugin_modules)
    if isinstance(error, OSError):
        location = message.partition(f"{type(error).__name__}: ")[0]
        return location + format_os_error(error)
    return message
