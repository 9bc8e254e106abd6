"""Reads a duration or "result" on each line, and replies in JSON."""

import itertools
import json
import sys
import threading
import time

from .spec import Spec, format_results

spec = Spec.load(sys.argv[1])
numbers = itertools.count()
driver, get_statements, check_row_count = spec.driver, spec.get_statements, spec.check_row_count


def serve(run, run_first_request):
    for line in sys.stdin:
        if line == "result\n":
            reply = format_results(run_first_request())
        else:
            start = time.perf_counter()
            request_count = run(start + float(line))
            reply = {"requests": request_count, "seconds": time.perf_counter() - start}
        print(json.dumps(reply), flush=True)


def serve_with_threads():
    request = driver(spec)

    def run_until_deadline(deadline):
        for request_count in itertools.count(1):
            n = next(numbers)
            check_row_count(n, request(get_statements(n)))
            if time.perf_counter() >= deadline:
                return request_count

    run = run_until_deadline
    if (count := spec["concurrency"]) > 1:
        from concurrent.futures import ThreadPoolExecutor

        threads = ThreadPoolExecutor(count)
        barrier = threading.Barrier(count)
        list(threads.map(lambda _: barrier.wait(), range(count)))

        def run(deadline):
            return sum(threads.map(run_until_deadline, [deadline] * count))

    serve(run, lambda: request(get_statements(0)))


def serve_with_tasks():
    import asyncio

    import uvloop

    run_until_complete = uvloop.new_event_loop().run_until_complete
    request = run_until_complete(driver(spec))

    async def run_until_deadline(deadline):
        for request_count in itertools.count(1):
            n = next(numbers)
            check_row_count(n, await request(get_statements(n)))
            if time.perf_counter() >= deadline:
                return request_count

    async def run(deadline):
        return sum(
            await asyncio.gather(
                *(run_until_deadline(deadline) for _ in range(spec["concurrency"]))
            )
        )

    serve(
        lambda deadline: run_until_complete(run(deadline)),
        lambda: run_until_complete(request(get_statements(0))),
    )


if spec["driver"].startswith("tasks."):
    serve_with_tasks()
else:
    serve_with_threads()
