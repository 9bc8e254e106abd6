"""pgvector's types: through a user's own conversion, and through pgvector's package."""

import json
from array import array

import pytest

import rpool
from support.postgres import Cluster, install_postgres_18
from support.process import run_python_source

pytestmark = pytest.mark.direct


@pytest.fixture(scope="module")
def server():
    """pgvector comes with the PostgreSQL from conda-forge."""
    with Cluster(bin_directory=install_postgres_18()) as cluster:
        cluster.run_sql("create extension vector")
        yield cluster


def test_vectors_round_trip(server):
    server.run_sql("create table point (id int, at vector(2))")
    near, far = array("f", [1, 0.5]), array("f", [9, 9])
    with rpool.Pool(server.dsn()) as pool:
        with pool.borrow() as conn:
            assert conn.execute("select '[1,2]'::vector").fetchone() == ("[1,2]",)

        pool.adapters.register_converter(array, lambda vector: json.dumps(vector.tolist()))
        pool.adapters.register_loader("vector", lambda text: array("f", json.loads(text)))
        with pool.borrow() as conn, conn.cursor() as cursor:
            cursor.execute("insert into point values (1, %s)", [far])
            with cursor.copy("copy point from stdin") as copy:
                copy.write_row([2, near])
            for _ in range(4):
                cursor.execute("select at, array[at] from point order by at <-> %s", [near])
                assert cursor.fetchall() == [(near, [near]), (far, [far])]
            with cursor.copy("copy point to stdout") as copy:
                copy.set_types(["int4", "vector"])
                assert list(copy.rows()) == [(1, far), (2, near)]


REGISTER_VECTOR_SOURCE = """
    import asyncio, sys
    import rpool

    if sys.argv[2] == "rpool":
        rpool.replace_psycopg()

    import numpy, psycopg
    from pgvector import Bit, HalfVector, SparseVector, Vector
    from pgvector.psycopg import register_vector, register_vector_async

    assert (psycopg.Connection is rpool.Connection) == (sys.argv[2] == "rpool")
    row = (Vector([1, 0.5]), HalfVector([2, 3]), SparseVector([0, 4]), Bit("10"))
    with psycopg.connect(sys.argv[1]) as conn:
        register_vector(conn)
        conn.execute("create temp table item (a vector, b halfvec, c sparsevec, d bit(2))")
        for placeholder in ("%s", "%t", "%b"):
            conn.execute(f"insert into item values ({', '.join([placeholder] * 4)})", row)
        cursor = conn.cursor()
        for format, types in [("text", ()), ("binary", ()), ("binary", ("vector", "halfvec"))]:
            with cursor.copy(f"copy item (a, b) from stdin (format {format})") as copy:
                if types:
                    copy.set_types(types)
                copy.write_row((numpy.array([7, 8]), row[1]))
        for binary in (False, True):
            query = "select *, array[a], %s, %b from item order by a <-> %s, d"
            params = ([row[0]], [row[0]], numpy.array([1, 1]))
            print(conn.execute(query, params, binary=binary).fetchall())
        with cursor.copy("copy (select a, c from item) to stdout binary") as copy:
            copy.set_types(["vector", "sparsevec"])
            print(list(copy.rows()))
        print(psycopg.ClientCursor(conn).mogrify("%s, %s", [row[0], [row[0]]]))

    async def main():
        async with await psycopg.AsyncConnection.connect(sys.argv[1]) as conn:
            await register_vector_async(conn)
            print(await (await conn.execute("select %s", row[:1])).fetchone())

    asyncio.run(main())
"""


def test_register_vector_gives_the_same_results_as_on_psycopg(server):
    actual, expected = (
        run_python_source(REGISTER_VECTOR_SOURCE, server.plain_dsn(), driver)
        for driver in ("rpool", "psycopg")
    )
    assert actual == expected
    assert actual.endswith("(Vector([1.0, 0.5]),)\n")
