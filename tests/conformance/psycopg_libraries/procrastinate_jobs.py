"""Defers jobs from blocking and asyncio code. A worker runs them, the last after a NOTIFY."""

import asyncio
import contextlib
import logging

import procrastinate

logging.getLogger("procrastinate.blueprints").setLevel(logging.ERROR)
app = procrastinate.App(connector=procrastinate.PsycopgConnector())
totals = asyncio.Queue()


@app.task(name="add")
async def add_numbers(numbers):
    totals.put_nowait(sum(numbers))


async def count_rows(condition):
    return (await app.connector.execute_query_one_async(f"select count(*) from {condition}"))[
        "count"
    ]


async def main():
    async with app.open_async():
        worker = asyncio.create_task(app.run_worker_async(fetch_job_polling_interval=3600))
        print(await totals.get())
        while not await count_rows("procrastinate_jobs where status = 'succeeded'"):
            await asyncio.sleep(0.01)
        listeners = "pg_stat_activity where query ilike 'listen%%' and datname = current_database()"
        while not await count_rows(listeners):
            await asyncio.sleep(0.01)
        await add_numbers.defer_async(numbers=[3, 4])
        print(await totals.get())
        worker.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await worker
        print([job.status for job in await app.job_manager.list_jobs_async()])


with app.replace_connector(procrastinate.SyncPsycopgConnector()), app.open():
    app.schema_manager.apply_schema()
    add_numbers.configure(queueing_lock="once").defer(numbers=[1, 2])
    try:
        add_numbers.configure(queueing_lock="once").defer(numbers=[])
    except procrastinate.exceptions.AlreadyEnqueued as error:
        print(type(error).__name__)
asyncio.run(main())
