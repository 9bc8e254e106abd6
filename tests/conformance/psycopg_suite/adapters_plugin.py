"""A pytest plugin that gives rpool's `AdaptersMap` the private tables that psycopg's fixtures use.

`faker` lists the classes in `_dumpers`, and `global_adapters` saves and restores all three tables.
"""

import os

import pytest

if os.environ["RPOOL_SUITE_DRIVER"] == "rpool":
    from rpool.adapt import AdaptersMap, PyFormat
    from rpool.postgres import adapters as process_adapters
    from rpool.types import TypeInfo
    from rpool.types._defaults import DUMPERS

    def get_dumpers(adapters):
        """psycopg has no dumper for `dict`, so `faker` cannot generate one."""
        return {
            format: {name: cls for name, cls in DUMPERS[format].items() if name != "builtins.dict"}
            | registered
            for format, registered in zip(PyFormat, adapters._conversions.dumpers, strict=True)
        }

    def set_dumpers(adapters, tables):
        registered = [
            {key: cls for key, cls in table.items() if DUMPERS[format].get(key) is not cls}
            for format, table in tables.items()
        ]
        adapters._replace(dumpers=registered)

    def alias_field(name):
        return property(
            lambda adapters: getattr(adapters._conversions, name),
            lambda adapters, value: adapters._replace(**{name: value}),
        )

    AdaptersMap._dumpers = property(get_dumpers, set_dumpers)
    AdaptersMap._dumpers_by_oid = alias_field("oid_dumpers")
    AdaptersMap._loaders = alias_field("loaders")
    # The tests of `fetch` ask this before they start. rpool always uses `to_regtype`.
    TypeInfo._has_to_regtype_function = staticmethod(lambda conn: True)

    @pytest.fixture(autouse=True)
    def restore_process_adapters():
        """One test removes its registration from the private tables, which rpool never modifies."""
        conversions = process_adapters._conversions
        yield
        process_adapters._conversions = conversions
