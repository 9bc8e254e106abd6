"""Blocking drivers, in autocommit, the fastest mode for a single statement."""

import io
import threading
import time


def query(cursor, statements):
    results = []
    for sql, parameters, returns_rows in statements:
        cursor.execute(sql, parameters or None)
        if returns_rows:
            results.append(cursor.fetchall())
    return results


def waiting(cursor, statements):
    *before, (_, [microseconds], _), last = statements
    results = query(cursor, before)
    time.sleep(microseconds / 1e6)
    return results + query(cursor, [last])


def fetchone(cursor, statements):
    cursor.execute(statements[0][0])
    return [list(iter(cursor.fetchone, None))]


def iterate(cursor, statements):
    cursor.execute(statements[0][0])
    return [list(cursor)]


def dicts(cursor, statements):
    return [[row.values() for row in rows] for rows in query(cursor, statements)]


def transaction(cursor, statements):
    with cursor.connection.transaction():
        return query(cursor, statements)


def executemany(cursor, statements):
    with cursor.connection.transaction():
        cursor.executemany(*statements[0][:2])
    return []


def copy_in(cursor, statements):
    table, rows, _ = statements[0]
    with cursor.copy(f"copy {table} from stdin") as copy:
        for row in rows:
            copy.write_row(row)
    return []


def copy_out(cursor, statements):
    with cursor.copy(f"copy ({statements[0][0]}) to stdout") as copy:
        return _parse_copy_rows(b"".join(copy))


def _parse_copy_rows(data):
    return [list(zip(data.decode().splitlines(), strict=True))]


STYLES = {
    style.__name__: style
    for style in (
        query,
        waiting,
        fetchone,
        iterate,
        dicts,
        transaction,
        executemany,
        copy_in,
        copy_out,
    )
}


def rpool(spec):
    import rpool

    pool = rpool.Pool(spec["dsn"], max_size=spec["size"])
    run, options = STYLES[spec["style"]], {}
    if run is dicts:
        from rpool.rows import dict_row

        options = {"row_factory": dict_row}

    def request(statements):
        with pool.borrow(autocommit=True) as connection:
            return run(connection.cursor(**options), statements)

    return request


def psycopg(spec, binary=False, prepare_threshold=1):
    from psycopg.rows import dict_row
    from psycopg_pool import ConnectionPool

    run = STYLES[spec["style"]]
    options = {"autocommit": True, "prepare_threshold": prepare_threshold}
    if run is dicts:
        options["row_factory"] = dict_row
    pool = ConnectionPool(spec["dsn"], min_size=spec["size"], kwargs=options, open=True)
    pool.wait()

    def request(statements):
        connection = pool.getconn()
        try:
            return run(connection.cursor(binary=binary), statements)
        finally:
            pool.putconn(connection)

    return request


def psycopg_binary(spec):
    return psycopg(spec, binary=spec["style"] != "copy_out")


def psycopg_unprepared(spec):
    return psycopg(spec, prepare_threshold=None)


def _psycopg2_transaction(cursor, statements):
    with cursor.connection:
        return query(cursor, statements)


def _psycopg2_executemany(cursor, statements):
    from psycopg2.extras import execute_batch

    with cursor.connection:
        execute_batch(cursor, *statements[0][:2], page_size=1000)
    return []


def _psycopg2_copy_in(cursor, statements):
    table, rows, _ = statements[0]
    lines = "".join("\t".join(map(str, row)) + "\n" for row in rows)
    cursor.copy_expert(f"copy {table} from stdin", io.StringIO(lines))
    return []


def _psycopg2_copy_out(cursor, statements):
    data = io.BytesIO()
    cursor.copy_expert(f"copy ({statements[0][0]}) to stdout", data)
    return _parse_copy_rows(data.getvalue())


def psycopg2(spec):
    from psycopg2.pool import ThreadedConnectionPool

    pool = ThreadedConnectionPool(spec["size"], spec["size"], spec["dsn"])
    run = {
        "transaction": _psycopg2_transaction,
        "executemany": _psycopg2_executemany,
        "copy_in": _psycopg2_copy_in,
        "copy_out": _psycopg2_copy_out,
    }.get(spec["style"], STYLES[spec["style"]])
    options = {}
    if run is dicts:
        from psycopg2.extras import RealDictCursor

        options = {"cursor_factory": RealDictCursor}

    def request(statements):
        connection = pool.getconn()
        try:
            connection.autocommit = True
            return run(connection.cursor(**options), statements)
        finally:
            pool.putconn(connection)

    if spec["concurrency"] <= spec["size"]:
        return request

    # This pool raises rather than waits when it is empty.
    slots = threading.Semaphore(spec["size"])

    def waiting_request(statements):
        with slots:
            return request(statements)

    return waiting_request
