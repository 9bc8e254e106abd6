"""The process's conversions and types, under psycopg's names."""

from ._adapters_map import adapters

__all__ = ["adapters", "types"]

types = adapters.types
