"""The values that Django sends and expects, many of which are psycopg's classes."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import datetime, tzinfo
from functools import cache, lru_cache
from typing import Any

import psycopg
from django.db.backends.postgresql.psycopg_any import get_adapters_template
from psycopg.adapt import PyFormat, Transformer
from psycopg.types import hstore, multirange
from psycopg.types.range import Range

from ..adapt import AdaptersMap, Typed, adapters, load
from ..errors import DataError, ProgrammingError
from ..types.string import TextLoader

_TIMESTAMP = adapters.types.get_oid("timestamp")
_TIMESTAMPTZ = adapters.types.get_oid("timestamptz")
_OFFSET = re.compile(rb"(?<=:\d\d)(\.\d+)?[-+][\d:]+")


class DjangoAdapters(AdaptersMap):
    """Also takes psycopg's loaders and dumpers, as `django.contrib.postgres` registers them."""

    def register_loader(self, oid: int | str, loader: Any) -> None:
        if not _is_psycopg_adapter(loader, "load"):
            super().register_loader(oid, loader)
            return
        # rpool reads arrays, whose loaders have a `base_oid`, and hstore by itself.
        is_native = hasattr(loader, "base_oid") or loader is hstore.HstoreLoader
        if loader.format == psycopg.pq.Format.TEXT and not is_native:
            super().register_loader(oid, loader(oid if isinstance(oid, int) else 0).load)

    def register_dumper(self, cls: type | str | None, dumper: Any) -> None:
        if not _is_psycopg_adapter(dumper, "dump"):
            super().register_dumper(cls, dumper)
        elif cls is not None and dumper.format == psycopg.pq.Format.TEXT:
            cast = getattr(self.types.get(dumper.oid), "regtype", None)
            self.register_converter(cls, _create_converter(cls, dumper, cast))


def _is_psycopg_adapter(adapter: Any, method: str) -> bool:
    is_adapter = isinstance(adapter, type) and hasattr(adapter, method)
    return is_adapter and any(base.__module__.startswith("psycopg") for base in adapter.__mro__)


@lru_cache
def _create_converter(cls: type | str, dumper: Any, cast: str | None) -> Callable[[Any], Any]:
    """Cached, because `connection_created` has the same ones registered for every request."""
    context = psycopg.adapt.AdaptersMap(_get_psycopg_adapters())
    context.register_dumper(cls, dumper)
    return lambda value: _dump_by_psycopg(value, context, cast)


def _get_psycopg_adapters() -> Any:
    return get_adapters_template(False, None)


def _dump_by_psycopg(value: Any, context: Any = None, cast: str | None = None) -> Typed | None:
    try:
        dumper = Transformer(context or _get_psycopg_adapters()).get_dumper(value, PyFormat.TEXT)
        text = dumper.dump(value)
    except psycopg.Error as error:
        error_class = DataError if isinstance(error, psycopg.DataError) else ProgrammingError
        raise error_class(str(error)) from error
    return None if text is None else Typed(text, dumper.oid, cast)


def _load_naive(text: bytes) -> datetime:
    """The session's wall-clock time, which is what Django stores without USE_TZ."""
    timestamp: datetime = load(_TIMESTAMP, _OFFSET.sub(rb"\1", text))
    return timestamp


def set_cursor_time_zone(zone: tzinfo | None, cursor: Any) -> None:
    loader = (lambda text: load(_TIMESTAMPTZ, text).astimezone(zone)) if zone else _load_naive
    cursor.adapters.register_loader(_TIMESTAMPTZ, loader)


@cache
def get_django_adapters(*, naive: bool) -> DjangoAdapters:
    django_adapters = DjangoAdapters(adapters)
    django_adapters._replace(range_classes=(Range, multirange.Multirange))
    # JSONField decodes for itself, and the fields for addresses hold strings.
    for name in ("jsonb", "inet", "cidr"):
        django_adapters.register_loader(name, TextLoader)
    if naive:
        django_adapters.register_loader(_TIMESTAMPTZ, _load_naive)
    # Django's dumper sends a range of naive datetimes as tstzrange.
    django_adapters.register_converter(Range, _dump_by_psycopg)
    # The fallback for classes that rpool cannot dump.
    django_adapters.register_converter(object, _dump_by_psycopg)
    return django_adapters
