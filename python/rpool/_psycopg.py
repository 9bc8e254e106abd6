"""The module `psycopg`, after `replace_psycopg()`. It differs from `rpool` in its version."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import rpool
from rpool import *  # noqa: F403

# The release whose interface rpool has. Libraries compare it with their minimum.
__version__ = "3.3.0"

# An empty path makes this a package, whose submodules only the alias importer finds.
__path__: list[str] = []
__all__ = rpool.__all__


def __getattr__(name: str) -> Any:
    """Import a submodule at first access, as psycopg imports most of its own eagerly."""
    if name.startswith("__") or not find_spec(f"psycopg.{name}"):
        raise AttributeError(f"module 'psycopg', replaced by rpool, has no attribute {name!r}")
    return import_module(f"psycopg.{name}")
