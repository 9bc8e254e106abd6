"""Names for annotations. Only type checkers import this."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from .sql import Composable

T = TypeVar("T")

Awaited: TypeAlias = Coroutine[Any, Any, T]
Query: TypeAlias = str | bytes | Composable
Params: TypeAlias = Sequence[Any] | Mapping[str, Any]
Buffer: TypeAlias = bytes | bytearray | memoryview
Password: TypeAlias = str | Callable[[], str]
# A column's name, table OID, type OID, size and modifier, and whether it is binary.
ColumnFields: TypeAlias = tuple[bytes, int, int, int, int, bool]
