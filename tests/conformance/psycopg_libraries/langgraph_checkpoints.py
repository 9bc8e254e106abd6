"""Runs a graph twice in one thread, on each kind of connection that the checkpointer takes."""

import asyncio
import operator
from typing import Annotated, TypedDict

from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import START, StateGraph
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

OPTIONS = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}


class State(TypedDict):
    items: Annotated[list, operator.add]


def build_graph(saver):
    builder = StateGraph(State).add_node("count", lambda state: {"items": [len(state["items"])]})
    return builder.add_edge(START, "count").compile(checkpointer=saver)


def run_graph(saver, thread):
    graph, config = build_graph(saver), {"configurable": {"thread_id": thread}}
    graph.invoke({"items": [b"\x00"]}, config)
    print(thread, graph.invoke({"items": ["é"]}, config), len(list(saver.list(config))))
    saver.delete_thread(thread)
    print(saver.get(config))


async def run_async_graph(saver, thread):
    graph, config = build_graph(saver), {"configurable": {"thread_id": thread}}
    await graph.ainvoke({"items": [b"\x00"]}, config)
    result = await graph.ainvoke({"items": ["é"]}, config)
    print(thread, result, len([item async for item in saver.alist(config)]))


async def main():
    for pipeline in (False, True):
        async with AsyncPostgresSaver.from_conn_string("", pipeline=pipeline) as saver:
            await run_async_graph(saver, f"async pipeline={pipeline}")
    async with AsyncConnectionPool(kwargs=OPTIONS, open=False) as pool:
        await run_async_graph(AsyncPostgresSaver(pool), "async pool")


with ConnectionPool(kwargs=OPTIONS) as pool:
    PostgresSaver(pool).setup()
    run_graph(PostgresSaver(pool), "pool")
for pipeline in (False, True):
    with PostgresSaver.from_conn_string("", pipeline=pipeline) as saver:
        run_graph(saver, f"pipeline={pipeline}")
asyncio.run(main())
