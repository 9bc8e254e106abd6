"""`make demo`: rpool under PHP-FPM and in Python, on a temporary PostgreSQL."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from steps import Steps

from support import ROOT
from support.fpm import Fpm
from support.keeper import Keeper
from support.postgres import Cluster

SCRIPT = Path(__file__).with_name("step.php")


def report_check(passed, message):
    print(f"  {'ok' if passed else 'FAILED':<7}{message}", flush=True)
    if not passed:
        sys.exit(1)


def run_php_step(fpm, step, **arguments):
    return fpm.request_json(SCRIPT, step=step, **arguments)


def show_pooling(database, run_step, drivers):
    database.run_sql("truncate note")
    backends = {run_step("get_backend_pid") for _ in range(100)}
    report_check(len(backends) == 1, f"100 requests were served by {len(backends)} connection.")

    run_step("abandon_transaction")
    backend, rows, timeout = run_step("inspect_session")
    report_check(
        backend in backends and (rows, timeout) == (0, "0"),
        "A request set statement_timeout to 1h, inserted a row and never committed.\n"
        f"         The next, on the same connection, sees {rows} rows and a timeout of {timeout}.",
    )

    token = run_step("park")
    between = run_step("inspect_session")[1]
    run_step("resume", token=token)
    after = run_step("inspect_session")[1]
    report_check(
        (between, after) == (0, 2),
        "A transaction was parked by one request, and resumed and committed by a later one.\n"
        f"         Other requests saw {between} of its rows in between, and {after} after.",
    )

    rounds = [[run_step("time_page", driver=driver) for driver in drivers] for _ in range(100)]
    print("  Time for a request of five joins, the median of 100:")
    for driver, times in zip(drivers, zip(*rounds, strict=True), strict=True):
        print(f"    {driver:<16}{median(times) * 1000:7.2f} ms")


def show_sharing(keeper, fpm, clients):
    def send_request(number):
        return run_php_step(fpm, "wait_between_queries", number=number)

    start = time.monotonic()
    numbers = list(clients.map(send_request, range(160)))
    seconds, revocations = time.monotonic() - start, keeper.stats()[0]["revocations"]
    report_check(
        numbers == list(range(160)) and revocations > 0,
        "160 requests each ran a SET, waited 100 ms, and read their own value back.\n"
        f"         They lent their backend {revocations} times, and took {seconds:.1f} s."
        " Holding it takes 4 s.",
    )


def show_keeper(database):
    database.run_sql("truncate note")
    with Keeper() as keeper:
        env = {"RPOOL_DSN": database.pdo_dsn(keeper=keeper.socket, max_size=4)}
        with Fpm(32, env=env) as fpm, ThreadPoolExecutor(32) as clients:
            responses = clients.map(partial(run_php_step, fpm), ["run_slow_query"] * 500)
            workers, backends = map(set, zip(*responses, strict=True))
            report_check(
                len(backends) <= 4 < len(workers),
                f"{len(workers)} FPM workers served 500 requests on {len(backends)} connections.",
            )
            show_sharing(keeper, fpm, clients)
            token = run_php_step(fpm, "park")
        with Fpm(env=env) as fpm:
            run_php_step(fpm, "resume", token=token)
        rows = database.fetch_scalar("select count(*) from note")
        report_check(
            rows == 2, f"A parked transaction outlived FPM's restart, and committed {rows} rows."
        )


def main():
    with Cluster() as database:
        database.run_sql((ROOT / "bench/schema.sql").read_text())
        database.run_sql("create table note (body text); analyze")
        print(f"\nA temporary PostgreSQL is running on port {database.port}.")

        print("\nPHP, under PHP-FPM (demo/step.php)")
        env = {"RPOOL_DSN": database.pdo_dsn(), "PGSQL_DSN": database.pdo_dsn("pgsql")}
        with Fpm(env=env, extensions=["opcache"]) as fpm:
            show_pooling(
                database, partial(run_php_step, fpm), ["plain PDO", "persistent PDO", "rpool"]
            )

        print("\nPython (demo/steps.py)")
        steps = Steps(database.url())
        show_pooling(
            database,
            lambda step, **arguments: getattr(steps, step)(**arguments),
            ["plain psycopg", "rpool"],
        )
        steps.pool.close()

        print("\nThe keeper: one pool for all workers, with max_size=4")
        show_keeper(database)
    print("\nThe server and its files are gone. `make bench` compares rpool with tuned pools.")


if __name__ == "__main__":
    main()
