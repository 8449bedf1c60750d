"""Lazy references to functions in modules that are slow to import."""

import pkgutil
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LazyCallable:
    """Imports `target`, written as `package.module:name`, when it is called."""

    target: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return pkgutil.resolve_name(self.target)(*args, **kwargs)
