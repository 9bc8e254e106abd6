"""Programs written for psycopg and psycopg_pool, run on them or under `replace_psycopg()`."""

from .threads import query

EVENT_TYPES = ["int4", "int4", "text", "bool", "timestamptz", "numeric"]


def pipeline(connection, statements):
    with connection.pipeline():
        cursors = [connection.execute(sql, parameters) for sql, parameters, _ in statements]
    return [cursor.fetchall() for cursor in cursors]


def copy_in(connection, statements):
    table, rows, _ = statements[0]
    with connection.cursor().copy(f"copy {table} from stdin (format binary)") as copy:
        copy.set_types(["int4", "int4", "text"])
        for row in rows:
            copy.write_row(row)
    return []


def copy_out(connection, statements):
    with connection.cursor().copy(f"copy ({statements[0][0]}) to stdout (format binary)") as copy:
        copy.set_types(EVENT_TYPES)
        return [list(copy.rows())]


STYLES = {
    "query": lambda connection, statements: query(connection.cursor(), statements),
    "pipeline": pipeline,
    "copy_in": copy_in,
    "copy_out": copy_out,
}


def psycopg(spec):
    from psycopg_pool import ConnectionPool

    run, options = STYLES[spec["style"]], {"autocommit": True, "prepare_threshold": 1}
    pool = ConnectionPool(spec["dsn"], min_size=spec["size"], kwargs=options, open=True)
    pool.wait()

    def request(statements):
        with pool.connection() as connection:
            return run(connection, statements)

    return request


def rpool(spec):
    import rpool

    rpool.replace_psycopg()
    return psycopg(spec)
