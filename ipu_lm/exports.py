"""Public names that are imported on first use, so that `--help` doesn't wait for torch."""

from __future__ import annotations

import importlib
from typing import Any, Mapping


def export_lazily(namespace: dict[str, Any], sources: Mapping[str, str]) -> None:
    """Give a module's `globals()` these names, each from its source in this package.

    A type checker sees none of this, and reads the module's `if TYPE_CHECKING` imports instead.
    """

    def find(name: str) -> Any:
        if name not in sources:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__package__}.{sources[name]}"), name)

    namespace.update(__all__=sorted(sources), __getattr__=find, __dir__=lambda: sorted(sources))
