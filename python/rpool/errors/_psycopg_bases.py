"""Adds psycopg's exception classes to the bases of rpool's, so that handlers for either match.

It happens when an error is created, as psycopg may be imported after rpool. Changing `__bases__`
keeps each error's type, which a generated subclass would not.
"""

import sys
from threading import RLock

_MODULES = ("psycopg.errors", "psycopg_pool.errors")

# Each class that was examined, with the number of `_MODULES` that were imported at the time.
_examined: dict[type, int] = {}
_lock = RLock()


def add_psycopg_bases(error_class: type) -> None:
    modules = [sys.modules[name] for name in _MODULES if name in sys.modules]
    if _examined.get(error_class, 0) == len(modules):
        return
    with _lock:
        for ancestor in reversed(error_class.__mro__):
            if ancestor.__module__ != "rpool.errors":
                continue
            for module in modules:
                # After `replace_psycopg()`, the counterpart is the class itself.
                counterpart = getattr(module, ancestor.__name__, ancestor)
                if not issubclass(ancestor, counterpart):
                    ancestor.__bases__ += (counterpart,)
        _examined[error_class] = len(modules)
