"""The workload and the driver that a worker is given, and the checks of its results."""

import itertools
import json
from datetime import datetime
from importlib import import_module
from pathlib import Path


class Spec(dict):
    @classmethod
    def load(cls, path):
        spec = cls(json.loads(Path(path).read_text()))
        module_name, driver_name = spec["driver"].split(".")
        spec.driver = getattr(import_module(f"{__package__}.{module_name}"), driver_name)
        spec.requests, spec.row_counts, spec.unique = (
            spec["requests"],
            spec["row_counts"],
            spec["unique"],
        )
        return spec

    def get_statements(self, n):
        statements = self.requests[n % len(self.requests)]
        if self.unique:
            return [(sql.replace("{n}", str(n)), *rest) for sql, *rest in statements]
        return statements

    def check_row_count(self, n, results):
        if (rows := sum(map(len, results))) != (
            expected := self.row_counts[n % len(self.requests)]
        ):
            raise ValueError(f"request {n} returned {rows} rows, expected {expected}")


def format_value(value):
    """Format `value` in PostgreSQL's text format."""
    match value:
        case bool():
            return "t" if value else "f"
        case datetime():
            return value.isoformat(" ").removesuffix(":00")
        case list():
            return "{" + ",".join(map(format_value, value)) + "}"
        case dict():
            return json.dumps(value)
        case bytes() | memoryview():
            return "\\x" + value.hex()
        case _:
            return str(value)


def format_results(results):
    rows = itertools.chain.from_iterable(results)
    return "".join("\t".join(map(format_value, row)) + "\n" for row in rows)
