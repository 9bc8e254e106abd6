"""The SQLAlchemy dialect: `postgresql+rpool://`, for `create_engine` and `create_async_engine`."""

from ._dialect import AsyncDialect, Dialect
from ._pool import EnginePool

__all__ = ["AsyncDialect", "Dialect", "EnginePool"]
