"""Sending a dict as `hstore`. Reading one needs no registration."""

from collections.abc import Mapping

from ..adapt import AdaptContext, Typed, get_adapters
from . import TypeInfo
from ._native import NativeDumper, NativeLoader, derive_dumper


class BaseHstoreDumper(NativeDumper, type_name="hstore"): ...


class BaseHstoreBinaryDumper(NativeDumper, type_name="hstore", binary=True): ...


class HstoreLoader(NativeLoader, type_name="hstore"): ...


class HstoreBinaryLoader(NativeLoader, type_name="hstore", binary=True): ...


_DUMPER = BaseHstoreDumper(dict)


def hstore(pairs: Mapping[str, str | None], oid: int = 0) -> Typed:
    """A parameter of type `hstore`. A plain dict is sent as JSON."""
    return Typed(_DUMPER.dump(pairs) or b"", oid)


def register_hstore(info: TypeInfo, context: AdaptContext | None = None) -> None:
    """Send every dict as `hstore`, in `context` or in the whole process."""
    if not info:
        raise TypeError("info is None: is the hstore extension installed?")
    info.register(context)
    adapters = get_adapters(context)
    for dumper in (BaseHstoreBinaryDumper, BaseHstoreDumper):
        adapters.register_dumper(dict, derive_dumper(dumper, info.oid))
    for loader in (HstoreBinaryLoader, HstoreLoader):
        adapters.register_loader(info.oid, loader)
