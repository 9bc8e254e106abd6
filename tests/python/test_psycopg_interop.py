"""psycopg's own objects on rpool's connections, and the parts of its interface beyond queries."""

import pickle
import select
import socket
import subprocess
import sys
from dataclasses import dataclass

import psycopg
import psycopg_pool
import pytest
import sqlalchemy
from psycopg import rows, sql

import rpool
from rpool.conninfo import conninfo_to_dict, make_conninfo

needs_templates = pytest.mark.skipif(sys.version_info < (3, 14), reason="no template strings")


def run_python(source, *arguments):
    command = [sys.executable, "-c", source, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_errors_are_instances_of_psycopgs_classes(conn):
    with pytest.raises(psycopg.errors.UniqueViolation) as raised:
        conn.execute("insert into item values (1), (1)")
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert type(error) is rpool.errors.UniqueViolation
        assert isinstance(error, psycopg.IntegrityError)
        assert not isinstance(error, psycopg.OperationalError)
        assert (error.sqlstate, error.diag.constraint_name) == ("23505", "item_pkey")
    conn.close()
    with pytest.raises(psycopg.OperationalError):
        conn.execute("select 1")


def test_every_error_class_has_psycopgs_counterpart_as_base():
    classes = {name: cls for name, cls in vars(rpool.errors).items() if isinstance(cls, type)}
    names = [name for name, cls in classes.items() if issubclass(cls, rpool.Error)]
    assert len(names) > 250
    for name in names:
        counterpart = getattr(psycopg.errors, name, None) or getattr(psycopg_pool, name, None)
        assert isinstance(classes[name]("message"), counterpart or psycopg.Error), name


def test_expired_connect_timeout_is_psycopgs_connection_timeout(shared_database):
    with socket.create_server((shared_database.host, 0)) as listener:
        dsn = shared_database.dsn(port=listener.getsockname()[1], connect_timeout=0.1)
        with pytest.raises(psycopg.errors.ConnectionTimeout):
            rpool.connect(dsn)


def test_sqlalchemy_error_wraps_psycopgs_class(shared_database):
    engine = sqlalchemy.create_engine(shared_database.url("postgresql+rpool"))
    with pytest.raises(sqlalchemy.exc.IntegrityError) as raised, engine.begin() as connection:
        connection.exec_driver_sql("insert into item values (1), (1)")
    assert isinstance(raised.value.orig, psycopg.errors.UniqueViolation)


def test_psycopg_is_not_imported_and_may_be_imported_later():
    source = """
import sys, rpool
earlier = rpool.DataError()
assert "psycopg" not in sys.modules
import psycopg
assert isinstance(rpool.DataError(), psycopg.DataError)
"""
    assert run_python(source).stderr == ""


def test_cursor_accepts_psycopgs_sql_objects(conn):
    query = sql.SQL("select {} as {}, {}").format("100%s", sql.Identifier("a%b"), sql.Placeholder())
    for cursor in (conn.cursor(), conn.cursor("named"), rpool.ClientCursor(conn)):
        assert cursor.execute(query, [7]).fetchone() == ("100%s", 7)
        assert cursor.description[0].name == "a%b"
    mixed = rpool.sql.SQL("select 1 as {}").format(sql.Identifier("name"))
    assert conn.execute(mixed).description[0].name == "name"


def test_cursor_accepts_psycopgs_row_factories(conn):
    @dataclass
    class Pair:
        é: int
        b: int

    def fetch_row(factory):
        return conn.cursor(row_factory=factory).execute("select 1 as é, 2 as b").fetchone()

    assert fetch_row(rows.dict_row) == {"é": 1, "b": 2}
    assert fetch_row(rows.namedtuple_row).b == 2
    assert fetch_row(rows.class_row(Pair)) == Pair(1, 2)
    assert fetch_row(rows.scalar_row) == 1
    assert list(conn.cursor(row_factory=rows.dict_row).stream("select 1 as a")) == [{"a": 1}]


@needs_templates
def test_template_string_binds_values_and_quotes_names(conn):
    names = {"value": "it's 100%", "name": 'a"%s', "part": sql.SQL("5 % 3")}
    query = eval("t'select {value} as {name:i}, {value:l}, {part:q}, 7 % 4'", names)
    for cursor in (conn.cursor(), conn.cursor("named"), rpool.ClientCursor(conn)):
        assert cursor.execute(query).fetchone() == ("it's 100%", "it's 100%", 2, 3)
        assert cursor.description[0].name == 'a"%s'
    joined = rpool.sql.SQL(", ").join(eval("[t'{1}', t'{value}']", names))
    assert rpool.sql.as_string(joined) == "1, 'it''s 100%'"
    assert conn.execute(eval("t'select {joined:q}'", {"joined": joined})).fetchone()[0] == 1


@needs_templates
@pytest.mark.parametrize(
    ("source", "params", "error"),
    [
        ("t'{1!r}'", None, TypeError),
        ("t'{1}'", [1], TypeError),
        ("t'{1:d}'", None, rpool.ProgrammingError),
        ("t'{1:i}'", None, rpool.ProgrammingError),
        ("t'{str(1):q}'", None, rpool.ProgrammingError),
        ("t'{sql.NULL}'", None, rpool.ProgrammingError),
    ],
)
def test_invalid_template_string_is_rejected(conn, source, params, error):
    with pytest.raises(error):
        conn.execute(eval(source), params)


def test_named_cursor_and_copy_reject_second_statement(item_database):
    with rpool.connect(item_database.dsn(), autocommit=True) as conn:
        with pytest.raises(rpool.ProgrammingError, match="multiple commands"):
            conn.cursor("named", withhold=True).execute("select 1; insert into item values (1)")
        with pytest.raises(rpool.ProgrammingError, match="cannot be mixed"):
            with conn.cursor().copy("copy item to stdout; insert into item values (2)"):
                pass
        statement = r"copy item from stdin (format csv, escape '\', delimiter ';')"
        with conn.cursor().copy(statement) as copy:
            copy.write("3;name\n")
    assert item_database.run_sql("select id from item") == [(3,)]


def test_breaking_out_of_short_stream_keeps_backend(database):
    pids = set()
    for _ in range(100):
        with rpool.connect(database.dsn(max_size=1)) as conn:
            for pid, _ in conn.cursor().stream("select pg_backend_pid(), generate_series(1, 3)"):
                pids.add(pid)
                break
    assert len(pids) == 1


@pytest.mark.direct
def test_connect_has_no_default_max_size(database):
    connections = [rpool.connect(database.dsn(borrow_timeout=10)) for _ in range(25)]
    assert len({conn.info.backend_pid for conn in connections}) == 25
    for conn in connections:
        conn.close()


def test_engines_with_pool_size_have_separate_limits(database):
    url = database.url("postgresql+rpool")
    options = {"pool_size": 1, "max_overflow": 0, "pool_timeout": 0.2}
    first, second = (sqlalchemy.create_engine(url, **options) for _ in range(2))
    with first.begin() as one, second.begin() as other:
        query = sqlalchemy.text("select pg_backend_pid()")
        assert one.scalar(query) != other.scalar(query)
        with pytest.raises(sqlalchemy.exc.TimeoutError):
            first.connect()


def test_conninfo_round_trips_special_characters():
    keywords = {"dbname": "a'b\\", "password": "x;host=y z", "options": "", "max_size": "3"}
    assert conninfo_to_dict(make_conninfo(**keywords)) == keywords
    with pytest.raises(rpool.ProgrammingError, match="nonsense"):
        make_conninfo("dbname=shop", nonsense=1)


def test_info_lists_keywords_without_password(shared_database):
    with rpool.connect(shared_database.dsn(), application_name="shop app") as conn:
        assert conninfo_to_dict(conn.info.dsn)["application_name"] == "shop app"
        assert conn.info.password == shared_database.password
        assert shared_database.password not in conn.info.dsn + repr(conn)


def test_socket_and_pgconn_deliver_notifications(database):
    with rpool.connect(database.dsn(), autocommit=True) as conn:
        assert conn.pgconn.exec_(b"listen orders; select 'a', null").get_value(0, 0) == b"a"
        assert conn.pgconn.notifies() is None
        database.run_sql("notify orders, '42'")
        assert select.select([conn], [], [], 30)[0]
        conn.pgconn.consume_input()
        assert conn.pgconn.notifies().extra == b"42"


def test_replacement_aliases_every_module(shared_database):
    source = """
import sys, rpool
rpool.replace_psycopg()
rpool.replace_psycopg()
import psycopg, psycopg.types.json, psycopg_pool
from psycopg.errors import UniqueViolation
assert psycopg.types.json is rpool.types.json and UniqueViolation is rpool.errors.UniqueViolation
assert psycopg.__version__.startswith("3.")
with psycopg_pool.ConnectionPool(sys.argv[1], min_size=1) as pool, pool.connection() as conn:
    assert type(conn) is rpool.Connection is psycopg.Connection
assert not [module for module in sys.modules.values() if "packages/psycopg" in repr(module)]
"""
    assert run_python(source, shared_database.dsn()).stderr == ""


def test_late_replacement_says_what_to_do():
    stderr = run_python("import psycopg, rpool; rpool.replace_psycopg()").stderr
    assert "RuntimeError" in stderr and "before importing any library" in stderr
