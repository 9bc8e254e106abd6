"""One request under gunicorn. A wrong row count is an exception, which wrk counts as failed."""

import functools
import itertools
import os

from .spec import Spec, format_results

spec = Spec.load(os.environ["SPEC"])
numbers = itertools.count()


@functools.cache
def get_request_function():
    """Creates the pool in the worker, after the fork."""
    return spec.driver(spec)


def serve_request(environ, start_response):
    is_result = environ["QUERY_STRING"] == "result"
    n = 0 if is_result else next(numbers) + os.getpid()
    results = get_request_function()(spec.get_statements(n))
    spec.check_row_count(n, results)
    body = (format_results(results) if is_result else str(len(results))).encode()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]
