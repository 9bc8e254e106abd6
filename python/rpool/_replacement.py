"""Makes the modules `psycopg` and `psycopg_pool` resolve to rpool's."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

_PACKAGES = {"psycopg": "rpool._psycopg", "psycopg_pool": "rpool._psycopg_pool"}

# Any other `psycopg.name` is `rpool.name`.
_RENAMED_MODULES = {
    "psycopg.client_cursor": "rpool._cursor",
    "psycopg.connection": "rpool._connection",
    "psycopg.connection_async": "rpool._connection",
    "psycopg.cursor": "rpool._cursor",
    "psycopg.cursor_async": "rpool._cursor",
    "psycopg.dbapi20": "rpool._dbapi",
    "psycopg.raw_cursor": "rpool._cursor",
    "psycopg.server_cursor": "rpool._server_cursor",
    "psycopg.transaction": "rpool._transaction",
    "psycopg.version": "rpool._psycopg",
    **{
        f"psycopg_pool.{name}": "rpool._psycopg_pool"
        for name in ("abc", "errors", "null_pool", "null_pool_async", "pool", "pool_async")
    },
}


class _AliasImporter:
    """A finder and loader. An alias is the same object as its target, so classes are shared."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, submodule = name.partition(".")
        if package not in _PACKAGES:
            return None
        target_name = _PACKAGES.get(name) or _RENAMED_MODULES.get(name)
        if not target_name and package == "psycopg" and find_spec(f"rpool.{submodule}"):
            target_name = f"rpool.{submodule}"
        if not target_name:
            return None
        return ModuleSpec(name, self, loader_state=target_name)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        sys.modules[module.__name__] = import_module(module.__spec__.loader_state)


_IMPORTER = _AliasImporter()


def replace_psycopg() -> None:
    """Make `import psycopg` and `import psycopg_pool` load rpool, for the rest of the process.

    Call it before anything imports either. A second call does nothing.
    """
    if _IMPORTER in sys.meta_path:
        return
    if imported := [package for package in _PACKAGES if package in sys.modules]:
        raise RuntimeError(
            f"rpool.replace_psycopg() was called after {imported[0]} was imported. Call it at the"
            " top of the program's entry point, before importing any library that uses psycopg;"
            " `python -X importtime` shows which one does"
        )
    sys.meta_path.insert(0, _IMPORTER)


def format_repr(instance: object, state: str) -> str:
    """The `repr` of one of the driver's objects, under the name by which programs import it."""
    name = type(instance).__name__
    name = f"psycopg.{name} (rpool)" if _IMPORTER in sys.meta_path else f"rpool.{name}"
    return f"<{name} {state} at {id(instance):#x}>"
