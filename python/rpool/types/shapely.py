"""Shapely's geometries as PostGIS's. This module needs the package `shapely`."""

from typing import Any

from shapely import wkb  # type: ignore[import-untyped]
from shapely.geometry.base import BaseGeometry  # type: ignore[import-untyped]

from ..adapt import AdaptContext, Buffer, Dumper, Loader, get_adapters
from ..pq import Format
from . import TypeInfo
from ._native import derive_dumper


class GeometryLoader(Loader):
    def load(self, data: Buffer) -> Any:
        return wkb.loads(bytes.fromhex(str(data, "ascii")))


class GeometryBinaryLoader(Loader):
    format = Format.BINARY

    def load(self, data: Buffer) -> Any:
        return wkb.loads(bytes(data))


class BaseGeometryDumper(Dumper):
    def dump(self, obj: Any) -> Buffer | None:
        return _dump_ewkb(obj).hex().upper().encode()


class BaseGeometryBinaryDumper(Dumper):
    format = Format.BINARY

    def dump(self, obj: Any) -> Buffer | None:
        return _dump_ewkb(obj)


def _dump_ewkb(geometry: Any) -> bytes:
    return bytes(wkb.dumps(geometry, include_srid=True))


def register_shapely(info: TypeInfo, context: AdaptContext | None = None) -> None:
    """Convert Shapely's geometries to and from the type `info`, with their SRID."""
    if not info:
        raise TypeError("info is None: is the postgis extension installed?")
    info.register(context)
    adapters = get_adapters(context)
    for dumper in (BaseGeometryDumper, BaseGeometryBinaryDumper):
        adapters.register_dumper(BaseGeometry, derive_dumper(dumper, info.oid))
    for loader in (GeometryLoader, GeometryBinaryLoader):
        adapters.register_loader(info.oid, loader)
