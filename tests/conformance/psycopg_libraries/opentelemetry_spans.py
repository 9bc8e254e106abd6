"""Prints the spans of blocking and asyncio connections and pools."""

import asyncio
import contextlib

import psycopg
import psycopg_pool
from opentelemetry.instrumentation.psycopg import PsycopgInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from psycopg import sql

exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
PsycopgInstrumentor().instrument(tracer_provider=provider)

with psycopg.connect(autocommit=True) as conn:
    conn.execute("create temp table item (id int)")
    conn.cursor().executemany("insert into item values (%s)", [[1], [2]])
    print(conn.execute(sql.SQL("select {} from item").format(sql.Identifier("id"))).fetchall())
    with contextlib.suppress(psycopg.errors.DivisionByZero):
        conn.execute("select 1 / %s", [0], prepare=False)

with psycopg_pool.ConnectionPool(min_size=1) as pool:
    for number in range(2):
        with pool.connection() as conn:
            conn.execute("select %s", [number])


async def main():
    async with await psycopg.AsyncConnection.connect() as conn:
        print(await (await conn.execute("select 'async'")).fetchone())
    async with psycopg_pool.AsyncConnectionPool(min_size=1, open=False) as pool:
        async with pool.connection() as conn:
            await conn.execute("select 'async pool'")


asyncio.run(main())
for span in exporter.get_finished_spans():
    print(span.name, span.kind, span.status.status_code, sorted(span.attributes.items()))
