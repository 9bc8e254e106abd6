"""The dumper for `None`."""

from ..abc import Buffer
from ..adapt import Dumper


class NoneDumper(Dumper):
    def dump(self, obj: None) -> Buffer | None:
        return None
