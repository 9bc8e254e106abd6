"""Exceptions: those of PEP 249, and under them a class for each SQLSTATE."""

from ._base import CancellationTimeout as CancellationTimeout
from ._base import ConnectionTimeout as ConnectionTimeout
from ._base import DatabaseError as DatabaseError
from ._base import DataError as DataError
from ._base import Diagnostic as Diagnostic
from ._base import Error as Error
from ._base import IntegrityError as IntegrityError
from ._base import InterfaceError as InterfaceError
from ._base import InternalError as InternalError
from ._base import NotSupportedError as NotSupportedError
from ._base import OperationalError as OperationalError
from ._base import PipelineAborted as PipelineAborted
from ._base import PoolClosed as PoolClosed
from ._base import PoolTimeout as PoolTimeout
from ._base import ProgrammingError as ProgrammingError
from ._base import TooManyRequests as TooManyRequests
from ._base import Warning as Warning
from ._base import _build_server_error as _build_server_error
from ._base import lookup as lookup
from ._sqlstates import *  # noqa: F403
