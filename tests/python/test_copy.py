import io
from datetime import datetime

import pytest

import rpool
from rpool import errors
from rpool.copy import FileWriter, LibpqWriter
from rpool.types import TypeInfo
from rpool.types.hstore import register_hstore
from support.process import run_python, run_python_source
from support.queries import fetch_scalar


def test_rows_round_trip(conn):
    rows = [(n, None if n % 3 else f"a\tb\\{n}\n") for n in range(20_000)]
    cursor = conn.cursor()
    with cursor.copy("copy item from stdin") as copy:
        for row in rows:
            copy.write_row(row)
    assert cursor.rowcount == len(rows)
    with cursor.copy("copy (select * from item where id >= %s order by id) to stdout", [0]) as copy:
        assert copy.read_row() == ("0", rows[0][1])
        copy.set_types(["integer", 25])
        assert list(copy.rows()) == rows[1:]
        assert (copy.read(), copy.read_row()) == (b"", None)
    assert cursor.rowcount == len(rows)


@pytest.mark.parametrize("format", ["text", "csv", "binary"])
def test_blocks_round_trip_in_every_format(conn, format):
    cursor = conn.cursor()
    source = "select n, n || ',\"' from generate_series(1, 9000) n"
    with cursor.copy(f"copy ({source}) to stdout (format {format})") as copy:
        data = b"".join(copy)
    with cursor.copy(f"copy item from stdin (format {format})") as copy:
        copy.write(data[:7])
        copy.write(memoryview(data)[7:])
    assert conn.execute("table item").fetchall() == conn.execute(source).fetchall()


@pytest.mark.parametrize("option", ["(FORMAT BINARY)", "with (format 'binary')", "binary"])
def test_binary_rows_round_trip(conn, option):
    rows = [(n, None if n % 3 else f"a\t{n}") for n in range(10_000)]
    cursor = conn.cursor()
    with cursor.copy(f"copy item from stdin {option}") as copy:
        for row in rows:
            copy.write_row(row)
    with cursor.copy(f"copy (table item order by id) to stdout {option}") as copy:
        assert copy.read_row() == (bytes(4), b"a\t0")
        copy.set_types(["int4", "text"])
        assert list(copy.rows()) == rows[1:]
    assert cursor.rowcount == len(rows)


async def test_binary_rows_round_trip_under_asyncio(async_pool):
    async with async_pool.borrow() as conn, conn.transaction(force_rollback=True):
        async with conn.cursor().copy("copy item from stdin binary") as copy:
            await copy.write_row([1, "pen"])
        async with conn.cursor().copy("copy item to stdout binary") as copy:
            copy.set_types(["int4", "text"])
            assert [row async for row in copy.rows()] == [(1, "pen")]


def test_empty_binary_copy_succeeds_in_both_directions(conn):
    cursor = conn.cursor()
    with cursor.copy("copy item from stdin binary"):
        pass
    assert cursor.rowcount == 0
    with cursor.copy("copy item to stdout binary") as copy:
        assert copy.read_row() is None


@pytest.mark.parametrize(
    ("type", "value", "error", "message"),
    [
        ("int2", 40_000, rpool.DataError, "out of range for int2"),
        ("float4", 1e39, rpool.DataError, "out of range for float4"),
        ("int4", "1", TypeError, "class 'str' as int4"),
        ("bool", "false", TypeError, "class 'str' as bool"),
        ("timestamptz", datetime(2020, 1, 1), TypeError, "without a time zone"),
        ("int4[]", [[1], [2, 3]], rpool.DataError, "different lengths"),
        ("point", "(1.00000,2.0000)", rpool.ProgrammingError, "binary dumper for point"),
    ],
)
def test_binary_row_rejects_value_that_its_type_cannot_hold(conn, type, value, error, message):
    cursor = conn.execute(f"create temp table target (value {type})")
    with cursor.copy("copy target from stdin binary") as copy:
        copy.set_types([type])
        with pytest.raises(error, match=message):
            copy.write_row([value])
        copy.write_row([None])
    assert cursor.execute("table target").fetchall() == [(None,)]


@pytest.mark.parametrize("format", ["text", "binary"])
def test_set_types_selects_the_dumpers(conn, format):
    cursor = conn.execute("create temp table target (a int8, b jsonb, c jsonb[], d hstore)")
    register_hstore(TypeInfo.fetch(conn, "hstore"), cursor)
    row = (1, ["x"], ["y", {"z": 1}], {"k": None})
    with cursor.copy(f"copy target from stdin (format {format})") as copy:
        copy.set_types(["int8", "jsonb", "jsonb[]", "hstore"])
        with pytest.raises(rpool.DataError, match="expected 4 values in row, got 1"):
            copy.write_row([1])
        copy.write_row(row)
    assert cursor.execute("table target").fetchall() == [row]


@pytest.mark.parametrize("format", ["text", "binary"])
def test_converter_applies_to_a_column_with_a_set_type(conn, format):
    cursor = conn.execute("create temp table target (a jsonb, b int4)")
    cursor.adapters.register_converter(complex, lambda number: int(number.real))
    with cursor.copy(f"copy target from stdin (format {format})") as copy:
        copy.set_types(["jsonb", "int4"])
        copy.write_row([1 + 0j, 2 + 0j])
    assert cursor.execute("table target").fetchall() == [(1, 2)]


@pytest.mark.parametrize("binary", [False, True])
def test_file_writer_receives_what_the_server_would_send(conn, binary):
    file, cursor = io.BytesIO(), conn.cursor()
    with rpool.Copy(cursor, binary=binary, writer=FileWriter(file)) as copy:
        copy.write_row([1, "a\tb"])
    with cursor.copy(f"copy (select 1, 'a\tb') to stdout {'binary' * binary}") as copy:
        assert file.getvalue() == b"".join(copy)


def test_writer_subclass_observes_the_data_sent(conn):
    blocks = []

    class RecordingWriter(LibpqWriter):
        def write(self, data):
            blocks.append(data)
            super().write(data)

    cursor = conn.cursor()
    with cursor.copy("copy item from stdin", writer=RecordingWriter(cursor)) as copy:
        copy.write_row([1, "pen"])
    with cursor.copy("copy item from stdin") as copy:
        copy.writer.write(b"2\tink\n")
    assert blocks == [b"1\tpen\n"]
    assert cursor.execute("table item order by id").fetchall() == [(1, "pen"), (2, "ink")]


def test_copy_rejects_a_second_statement(conn):
    cursor = conn.cursor()
    with pytest.raises(rpool.ProgrammingError, match="mixed with other statements"):
        with cursor.copy("copy (select 1) to stdout; insert into item values (1)"):
            pass
    assert fetch_scalar(conn, "select count(*) from item") == 0
    with cursor.copy("copy (select 'é;') to stdout; -- comment") as copy:
        assert list(copy.rows()) == [("é;",)]


def test_copy_to_has_a_description_and_no_rows_to_fetch(conn):
    cursor = conn.cursor()
    with cursor.copy("copy item to stdout"):
        assert [column.name for column in cursor.description] == ["column_1", "column_2"]
        with pytest.raises(rpool.ProgrammingError):
            cursor.fetchone()
    assert len(cursor.description) == 2


def test_server_error_caught_in_copy_to_block_is_not_raised_again(conn):
    conn.autocommit = True
    with conn.cursor().copy("copy (select 1 / n from generate_series(-1, 0) n) to stdout") as copy:
        with pytest.raises(errors.DivisionByZero):
            list(copy)
    assert fetch_scalar(conn, "select 1") == 1


@pytest.mark.direct
def test_break_out_of_a_short_stream_keeps_the_connection(database):
    with rpool.Pool(database.dsn(), max_size=1) as pool:
        pids = set()
        for _ in range(100):
            with pool.borrow() as conn:
                query = "select pg_backend_pid() from generate_series(1, 3)"
                for (pid,) in conn.cursor().stream(query):
                    pids.add(pid)
                    break
        assert len(pids) == 1


def test_forked_child_that_drops_a_copy_does_not_read_its_rows(shared_database):
    source = """
        import os, sys, rpool

        with rpool.connect(sys.argv[1]) as conn:
            with conn.cursor().copy("copy (select generate_series(1, 50000)) to stdout") as copy:
                if os.fork() == 0:
                    copy.finish(KeyboardInterrupt())
                    os._exit(0)
                assert os.wait()[1] == 0
                print(sum(1 for _ in copy))
    """
    assert run_python_source(source, shared_database.dsn()) == "50000\n"


def test_exception_in_copy_block_stores_nothing(conn):
    conn.autocommit = True
    for error in [ValueError, KeyboardInterrupt]:
        with pytest.raises(error), conn.cursor().copy("copy item from stdin") as copy:
            copy.write("".join(f"{n}\ta\n" for n in range(20_000)))
            raise error
        assert fetch_scalar(conn, "select count(*) from item") == 0


def test_failed_write_row_sends_no_partial_row(conn):
    with conn.cursor().copy("copy item from stdin") as copy:
        with pytest.raises(rpool.ProgrammingError, match="cannot adapt"):
            copy.write_row([1, object()])
        copy.write_row([2, "pen"])
    assert conn.execute("table item").fetchall() == [(2, "pen")]


@pytest.mark.parametrize("count", [2, 100_000])
def test_server_error_is_raised(conn, count):
    with pytest.raises(errors.InvalidTextRepresentation, match="line 1"):
        with conn.cursor().copy("copy item from stdin") as copy:
            for _ in range(count):
                copy.write_row(["one", "pen"])
    conn.rollback()
    assert fetch_scalar(conn, "select 1") == 1


def test_server_error_caught_in_copy_from_block_is_raised_again_on_exit(conn):
    conn.autocommit = True
    invalid = errors.InvalidTextRepresentation
    with pytest.raises(invalid), conn.cursor().copy("copy item from stdin") as copy:
        with pytest.raises(invalid):
            while True:
                copy.write("one\tpen\n" * 10_000)


def test_early_exit_from_copy_out_keeps_connection_usable(conn):
    cursor = conn.cursor()
    with cursor.copy("copy (select generate_series(1, 50000)) to stdout") as copy:
        assert copy.read() == b"1\n"
    assert fetch_scalar(conn, "select 1") == 1
    with pytest.raises(ValueError), cursor.copy("copy (select generate_series(1, 1e12)) to stdout"):
        raise ValueError
    conn.rollback()
    assert fetch_scalar(conn, "select 2") == 2


def test_copy_and_execute_reject_each_others_statements(conn):
    conn.autocommit = True
    for statement in ["copy item from stdin", "copy item to stdout"]:
        with pytest.raises(rpool.ProgrammingError, match=r"use cursor.copy\(\)"):
            conn.execute(statement)
    with pytest.raises(rpool.ProgrammingError, match="only for COPY"):
        conn.cursor().copy("select 1").__enter__()
    with conn.cursor().copy("copy item to stdout") as copy:
        with pytest.raises(rpool.ProgrammingError, match="no COPY FROM STDIN"):
            copy.write("1")
    assert fetch_scalar(conn, "select 1") == 1


STREAMING_SOURCE = """
    import resource, sys, rpool

    def get_peak_rss():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def named(count):
        with conn.cursor("big") as cursor:
            return sum(1 for _ in cursor.execute(QUERY, [count]))

    def stream(count):
        return sum(1 for _ in conn.cursor().stream(QUERY, [count]))

    def copy_out(count):
        with conn.cursor().copy(f"copy ({QUERY}) to stdout", [count]) as copy:
            return sum(1 for _ in copy.rows())

    def copy_in(count):
        with conn.cursor().copy("copy item from stdin where id = 0") as copy:
            for n in range(count):
                copy.write_row((n, "x" * 100))
        assert conn.execute("delete from item").rowcount == 1
        return count

    QUERY = "select generate_series(1, %s), repeat('x', 100)"
    conn = rpool.connect(sys.argv[1])
    transfer_rows, count = globals()[sys.argv[2]], int(sys.argv[3])
    transfer_rows(20_000)
    before = get_peak_rss()
    assert transfer_rows(count) == count
    print(get_peak_rss() - before)
"""


@pytest.mark.parametrize("method", ["named", "stream", "copy_out", "copy_in"])
@pytest.mark.parametrize("count", [150_000, pytest.param(10_000_000, marks=pytest.mark.long)])
def test_streaming_memory_is_bounded(shared_database, write_script, method, count):
    growth_in_kilobytes = int(
        run_python(write_script(STREAMING_SOURCE), shared_database.dsn(), method, count).stdout
    )
    assert growth_in_kilobytes < 5000
