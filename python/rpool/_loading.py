"""Helpers for decoding values. The native module imports this at first use."""

import json
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from .errors import NotSupportedError

# The scanner of `json.loads`, without its three Python frames.
scan_json: Callable[[str, int], tuple[Any, int]] = vars(json.JSONDecoder())["scan_once"]

allocate_uuid = partial(object.__new__, uuid.UUID)
UUID_SAFETY = uuid.SafeUUID.unknown


class DateStyleError(NotSupportedError, NotImplementedError):
    """A `timestamptz` in a style other than ISO. psycopg raises `NotImplementedError` for it."""
