"""The session's time zone and encoding, as Python objects."""

import codecs
from datetime import timezone, tzinfo
from functools import lru_cache

from ._runtime import logger
from .errors import NotSupportedError

_CODECS = {
    "SQL_ASCII": "utf-8",
    "UNICODE": "utf-8",
    "KOI8R": "koi8-r",
    "KOI8U": "koi8-u",
    "SJIS": "cp932",
    "UHC": "cp949",
}


@lru_cache(256)
def get_time_zone(name: str) -> tzinfo:
    """Return UTC if `name` is unknown to Python. Timestamps still denote the same instants."""
    # Imported lazily: it is slow to import, and a UTC session does not need it.
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name)
    except (KeyError, OSError, ValueError):
        logger.warning("Python does not know the time zone %r, so timestamps are in UTC", name)
        return timezone.utc


def get_codec(encoding: str) -> str:
    try:
        return codecs.lookup(_CODECS.get(encoding) or encoding.replace("WIN", "cp")).name
    except LookupError:
        raise NotSupportedError(f"Python has no codec for client_encoding {encoding}") from None
