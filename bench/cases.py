"""The benchmark's cases: a workload, the targets that run it, and rpool's speedup goal."""

from dataclasses import dataclass, field

from . import workloads
from .targets import NewProcessTarget
from .workloads import Workload

RPOOL, BASELINE = "rpool", "bare wire"

PDO_PEERS = {
    "persistent PDO": "default",
    "persistent PDO, DISABLE_PREPARES": "unprepared",
    "persistent PDO, emulated": "emulated",
}
# Named statements do not survive PgBouncer's transaction mode.
PGBOUNCER_PEERS = {"PgBouncer, DISABLE_PREPARES": "unprepared", "PgBouncer, emulated": "emulated"}
PYTHON_PGBOUNCER_PEERS = {
    "PgBouncer, psycopg": "threads.psycopg_unprepared",
    "PgBouncer, psycopg2": "threads.psycopg2",
}
THREADED_PEERS = {
    "psycopg_pool": "threads.psycopg",
    "psycopg_pool, binary": "threads.psycopg_binary",
    "psycopg2 pool": "threads.psycopg2",
}
ASYNCIO_PEERS = {
    "asyncpg": "tasks.asyncpg",
    "asyncpg, no reset": "tasks.asyncpg_without_reset",
    "psqlpy": "tasks.psqlpy",
    "psycopg_pool": "tasks.psycopg",
}


@dataclass
class Case:
    """`targets` maps a name to a function that starts the target in a `BenchmarkEnvironment`.

    rpool should be `goal` times as fast as the fastest peer, and reach `peer_goals` against those
    peers. With no goal it should be no slower, within the noise or `tolerance_seconds`.
    """

    name: str
    title: str
    workload: Workload
    targets: dict
    goal: float | None = None
    peer_goals: dict = field(default_factory=dict)
    tolerance_seconds: float = 0.0
    rounds: int = 9
    seconds: float = 0.12
    memory: bool = False
    charted: bool = True


def _extend_rounds(case_options):
    """Lengthen the rounds, since the scheduler needs time to distribute threads over cores."""
    return case_options | {"seconds": 0.5}


def _build_targets(method, workload, drivers, **options):
    def build_factory(driver):
        return lambda environment: getattr(environment, method)(workload, driver, **options)

    return {name: build_factory(driver) for name, driver in drivers.items()}


def _build_baseline_target(workload, route=None):
    return {BASELINE: lambda environment: environment.start_baseline(workload, route)}


def build_php_case(
    name, title, workload, goal=None, route=None, peers=PDO_PEERS, baseline=False, **case_options
):
    targets = _build_targets("start_php", workload, {RPOOL: "rpool"} | peers, route=route)
    targets |= _build_baseline_target(workload, route) if baseline else {}
    return Case(f"php-{name}", f"PHP, {title}", workload, targets, goal, **case_options)


def build_pgsql_case(name, title, workload, goal=None):
    workload = workload.with_style("pgsql")
    targets = _build_targets("start_pgsql", workload, {RPOOL: "rpool", "pg_pconnect": "stock"})
    return Case(f"pgsql-{name}", f"PHP pg_query_params, {title}", workload, targets, goal)


def build_python_case(
    name, title, workload, goal=None, route=None, threads=1, baseline=False, **case_options
):
    options = {"route": route, "concurrency": threads, "size": min(threads, 10)}
    targets = _build_targets(
        "start_python", workload, {RPOOL: "threads.rpool"} | THREADED_PEERS, **options
    )
    targets |= _build_baseline_target(workload, route) if baseline else {}
    case_options = _extend_rounds(case_options) if threads > 1 else case_options
    return Case(f"python-{name}", f"Python, {title}", workload, targets, goal, **case_options)


def build_replacement_case(name, title, workload, goal=None):
    drivers = {RPOOL: "psycopg_programs.rpool", "psycopg_pool": "psycopg_programs.psycopg"}
    targets = _build_targets("start_python", workload, drivers)
    return Case(f"replaced-{name}", f"Python, replace_psycopg(), {title}", workload, targets, goal)


def build_asyncio_case(name, title, workload, goal, **case_options):
    targets = _build_targets(
        "start_python", workload, {RPOOL: "tasks.rpool"} | ASYNCIO_PEERS, concurrency=50, size=10
    )
    title = f"asyncio, 50 tasks on 10 connections, {title}"
    return Case(f"asyncio-{name}", title, workload, targets, goal, **_extend_rounds(case_options))


def build_web_case(goal):
    targets = _build_targets("start_web", workloads.PAGE, {RPOOL: "rpool"} | PDO_PEERS, workers=4)
    title = "PHP, ten-query page through nginx and 4 FPM workers"
    return Case("php-fpm-page", title, workloads.PAGE, targets, goal, rounds=5, seconds=1)


def build_keeper_case(name, title, workload, goal, tls=False, rpool="rpool", peers=PGBOUNCER_PEERS):
    options = {"workers": 128, "size": 8, "tls": tls}
    targets = _build_targets("start_shared_web", workload, {RPOOL: rpool} | peers, **options)
    title += f" on 8 {'TLS ' * tls}connections"
    return Case(name, f"Keeper, {title}", workload, targets, goal, rounds=5, seconds=1)


def build_session_mode_case():
    case = build_keeper_case(
        "keeper-modes",
        "against its session mode, page through 128 FPM workers",
        workloads.PAGE,
        None,
        peers={},
    )
    options = {"workers": 128, "size": 8, "tls": False, "pool_mode": "session"}
    case.targets |= _build_targets(
        "start_shared_web", workloads.PAGE, {"rpool, pool_mode=session": "rpool"}, **options
    )
    case.charted = False
    return case


def build_busy_poll_case():
    case = build_php_case(
        "busy-poll", "page, with and without busy polling", workloads.PAGE, peers={}, charted=False
    )
    case.targets |= _build_targets(
        "start_php", workloads.PAGE, {"rpool, busy_poll=off": "rpool"}, route="no busy_poll"
    )
    return case


def _build_orm_case(name, title, driver, variants, workload, goal=None, route=None):
    def build_factory(fields):
        return lambda environment: environment.start_python(workload, driver, route, **fields)

    targets = {peer: build_factory(fields) for peer, fields in variants.items()}
    return Case(name, title, workload, targets, goal, rounds=7)


def build_sqlalchemy_case(name, title, workload, **options):
    engines = {name: {"engine": f"postgresql+{name}"} for name in (RPOOL, "psycopg", "psycopg2")}
    return _build_orm_case(
        name, f"SQLAlchemy, {title}", "orms.sqlalchemy", engines, workload, **options
    )


def build_django_case(name, title, workload, **options):
    stock = {"ENGINE": "django.db.backends.postgresql"}
    # Django turns psycopg's prepared statements off unless it is told otherwise.
    prepared = {"server_side_binding": True, "prepare_threshold": 1}
    databases = {
        RPOOL: {"ENGINE": "rpool.django"},
        "psycopg, persistent": stock | {"CONN_MAX_AGE": None},
        "psycopg, persistent and prepared": stock | {"CONN_MAX_AGE": None, "OPTIONS": prepared},
        "psycopg_pool, prepared": stock | {"OPTIONS": prepared | {"pool": True}},
    }
    variants = {peer: {"settings": settings} for peer, settings in databases.items()}
    return _build_orm_case(name, f"Django, {title}", "orms.django", variants, workload, **options)


def build_object_pool_case(name, title, threads, size, goal=None):
    workload = Workload([[]])
    drivers = {RPOOL: "object_pools.rpool", "SQLAlchemy QueuePool": "object_pools.queue_pool"}
    targets = _build_targets("start_python", workload, drivers, concurrency=threads, size=size)
    options = _extend_rounds({}) if threads > 1 else {}
    title = f"Object pool, borrow and release, {title}"
    return Case(f"objects-{name}", title, workload, targets, goal, charted=False, **options)


def build_statistics_case():
    # The statement returns no rows because the statistics alone give none.
    workload = workloads.Workload([[(f"{workloads.KEY} and price < 0", [7], True)]])
    targets = {RPOOL: lambda environment: environment.start_statistics()}
    targets |= _build_targets("start_php", workload, {"a whole request of one query": "rpool"})
    title = "Collecting statistics, alone (50x is 2% of a request)"
    return Case("statistics", title, workload, targets, goal=50, charted=False)


MAIN = [
    build_php_case("page", "ten-query page", workloads.PAGE, 2.3, baseline=True),
    build_web_case(2),
    build_pgsql_case("page", "ten-query page", workloads.PAGE, 2),
    build_pgsql_case("rows", "10,000 rows", workloads.ROWS),
    build_php_case(
        "transaction", "transaction of 4 statements", workloads.TRANSACTION, 1.8, baseline=True
    ),
    build_php_case(
        "one",
        "one query",
        workloads.ONE_QUERY,
        1.3,
        baseline=True,
        peer_goals={"persistent PDO": 2},
    ),
    build_php_case("rows", "10,000 rows", workloads.ROWS, 1.4, baseline=True),
    build_php_case(
        "page-1ms", "page, 1 ms round trip", workloads.PAGE, route="1 ms", baseline=True, rounds=5
    ),
    build_php_case(
        "transaction-1ms",
        "transaction, 1 ms round trip",
        workloads.TRANSACTION,
        route="1 ms",
        baseline=True,
        rounds=5,
    ),
    build_php_case(
        "one-1ms",
        "one query, 1 ms round trip",
        workloads.ONE_QUERY,
        0.95,
        route="1 ms",
        baseline=True,
        rounds=5,
    ),
    build_python_case("page", "ten-query page", workloads.PAGE, 2, baseline=True),
    build_python_case("page-8", "page, 8 threads", workloads.PAGE, 2, threads=8),
    build_python_case("one", "one query", workloads.ONE_QUERY, 1.5, baseline=True),
    build_python_case("one-8", "one query, 8 threads", workloads.ONE_QUERY, 1.5, threads=8),
    build_python_case("rows", "10,000 rows", workloads.ROWS, 2, baseline=True),
    build_python_case(
        "page-1ms", "page, 1 ms round trip", workloads.PAGE, route="1 ms", baseline=True, rounds=5
    ),
    build_replacement_case("page", "ten-query page", workloads.PAGE, 2),
    build_replacement_case("pipeline", "pipeline of 30 queries", workloads.PIPELINE),
    build_replacement_case("copy-in", "binary COPY in, 10,000 rows", workloads.COPY_IN),
    build_replacement_case("copy-out", "binary COPY out, 10,000 rows", workloads.COPY_OUT),
    build_asyncio_case("one", "one query", workloads.ONE_QUERY, 1.5),
    build_asyncio_case("page", "page", workloads.PAGE, 1.7),
    build_asyncio_case("rows", "10,000 rows", workloads.ROWS, 2, rounds=3),
    build_keeper_case("keeper", "page through 128 FPM workers", workloads.PAGE, 2),
    build_keeper_case("keeper-tls", "page through 128 FPM workers", workloads.PAGE, 1, tls=True),
    build_session_mode_case(),
    *(
        build_keeper_case(
            f"keeper-wait{name}{'-tls' * tls}",
            f"request with a 50 ms wait through 128 {server} workers",
            workloads.WAITING,
            1 if tls else 1.5,
            tls,
            **drivers,
        )
        for name, server, drivers in [
            ("", "FPM", {}),
            ("-python", "gunicorn", {"rpool": "threads.rpool", "peers": PYTHON_PGBOUNCER_PEERS}),
        ]
        for tls in (False, True)
    ),
    build_php_case(
        "laravel-1ms",
        "Laravel request of two queries, 1 ms round trip",
        workloads.TWO_QUERIES.with_style("illuminate"),
        2,
        route="1 ms",
        rounds=5,
    ),
    build_sqlalchemy_case(
        "sqlalchemy-1ms", "one read, 1 ms round trip", workloads.ONE_QUERY, goal=2, route="1 ms"
    ),
    build_django_case(
        "django-1ms",
        "one read in atomic(), 1 ms round trip",
        workloads.ONE_QUERY.with_style("transaction"),
        goal=2,
        route="1 ms",
    ),
    build_busy_poll_case(),
    build_statistics_case(),
    build_object_pool_case("1", "1 thread", threads=1, size=1, goal=2),
    build_object_pool_case("16", "16 threads", threads=16, size=16, goal=2),
]

SHORT_ROUNDS = {"rounds": 5, "seconds": 0.1}


def _build_php_and_python_cases(name, title, workload, **case_options):
    return [
        build_case(name, title, workload, **SHORT_ROUNDS | case_options)
        for build_case in (build_php_case, build_python_case)
    ]


def _build_fetch_mode_cases():
    narrow = {
        "column": workloads.ONE_COLUMN,
        "key_pair": workloads.TWO_COLUMNS,
        "bound": workloads.TWO_COLUMNS,
    }
    loops = {"fetch": "fetch() in a loop", "foreach": "foreach", "query": "FETCH_ASSOC"}
    # The prepare mode hardly affects a fetch of 1,000 rows, so only the fastest is measured.
    peer = {"persistent PDO, DISABLE_PREPARES": "unprepared"}
    for style in ["num", "both", "obj", "class", "func", *narrow, *loops]:
        workload = narrow.get(style, workloads.THOUSAND_ROWS).with_style(style)
        title = f"1,000 rows, {loops.get(style, f'FETCH_{style.upper()}')}"
        yield build_php_case(f"mode-{style}", title, workload, peers=peer, **SHORT_ROUNDS)
    for style in ("fetchone", "iterate", "dicts"):
        yield build_python_case(
            f"mode-{style}",
            f"1,000 rows, {style}",
            workloads.THOUSAND_ROWS.with_style(style),
            **SHORT_ROUNDS,
        )


def _build_startup_cases():
    title = "first request in a new process"
    drivers = {RPOOL: "rpool", "PDO, DISABLE_PREPARES": "new"}
    targets = _build_targets(
        "start_php", workloads.ONE_QUERY, drivers, target_class=NewProcessTarget
    )
    yield Case("php-first", f"PHP, {title}", workloads.ONE_QUERY, targets)
    drivers = {RPOOL: "threads.rpool", "psycopg2 pool": "threads.psycopg2"}
    drivers["psycopg_pool"] = "threads.psycopg"
    targets = _build_targets(
        "start_python", workloads.ONE_QUERY, drivers, target_class=NewProcessTarget
    )
    yield Case("python-first", f"Python, {title}", workloads.ONE_QUERY, targets, rounds=5)
    targets = {
        RPOOL: lambda environment: environment.start_empty_php(rpool=True),
        "without the extension": lambda environment: environment.start_empty_php(rpool=False),
    }
    title = "PHP, a process that never connects (1 ms allowed)"
    yield Case("php-load", title, Workload([[]]), targets, tolerance_seconds=0.001)


def _build_framework_cases():
    for style in ("doctrine", "illuminate"):
        yield build_php_case(
            style, f"page through {style.title()}", workloads.PAGE.with_style(style), **SHORT_ROUNDS
        )
    yield build_sqlalchemy_case("sqlalchemy", "page through the ORM", workloads.PAGE)
    yield build_django_case("django", "page through the ORM", workloads.PAGE)


WIDE = [
    *_build_fetch_mode_cases(),
    build_python_case(
        "transaction", "transaction of 4 statements", workloads.TRANSACTION, **SHORT_ROUNDS
    ),
    *_build_php_and_python_cases(
        "executemany", "1,000 inserts of one statement", workloads.EXECUTEMANY
    ),
    *_build_php_and_python_cases("copy-in", "COPY in, 10,000 rows", workloads.COPY_IN),
    *_build_php_and_python_cases("copy-out", "COPY out, 10,000 rows", workloads.COPY_OUT),
    *_build_php_and_python_cases("wide", "200 rows of 200 columns", workloads.WIDE_ROWS),
    *_build_php_and_python_cases("large-text", "a 10 MB text", workloads.LARGE_TEXT),
    *_build_php_and_python_cases("large-bytes", "a 10 MB bytea", workloads.LARGE_BYTES),
    *_build_php_and_python_cases("large-parameter", "a 10 MB parameter", workloads.LARGE_PARAMETER),
    *_build_php_and_python_cases("json", "1,000 JSON documents", workloads.JSON),
    *_build_php_and_python_cases("arrays", "1,000 rows of arrays", workloads.ARRAYS),
    *_build_php_and_python_cases("tls", "page over TLS", workloads.PAGE, route="tls"),
    *_build_php_and_python_cases("unix", "page over a Unix socket", workloads.PAGE, route="unix"),
    *_build_php_and_python_cases(
        "distinct", "one of 5,000 distinct statements", workloads.DISTINCT
    ),
    *_build_php_and_python_cases("unique", "one query that never repeats", workloads.NEVER_REPEATS),
    *_build_php_and_python_cases("set", "page after a SET", workloads.WITH_SET),
    *(
        build_python_case(
            f"threads-{count}",
            f"one query, {count} threads",
            workloads.ONE_QUERY,
            threads=count,
            **SHORT_ROUNDS,
        )
        for count in (2, 32, 256)
    ),
    *_build_php_and_python_cases(
        "100k",
        "100,000 rows",
        workloads.build_large_result_workload(100_000),
        rounds=3,
        memory=True,
    ),
    *_build_php_and_python_cases(
        "million",
        "1,000,000 rows",
        workloads.build_large_result_workload(1_000_000),
        rounds=2,
        memory=True,
    ),
    build_object_pool_case("16-on-4", "16 threads on 4 objects", threads=16, size=4),
    *_build_startup_cases(),
    *_build_framework_cases(),
]
