"""A forked child that closes its inherited descriptors, as a daemon does, on the shipped wheel."""

import sys

import pytest

from support.process import run_checked

PROGRAM = """
import asyncio, gc, os, socket, sys, traceback
import rpool

mode = sys.argv[1]
assert rpool.__file__.startswith(os.getcwd()), rpool.__file__


async def fetch_async():
    async with await rpool.AsyncConnection.connect() as conn:
        return await (await conn.execute("select 42")).fetchone()


def fetch():
    with rpool.connect() as conn:
        return conn.execute("select 42").fetchone()


if mode == "asyncio":
    loop = asyncio.new_event_loop()
    assert loop.run_until_complete(fetch_async()) == (42,)
else:
    assert fetch() == (42,)

if os.fork() == 0:
    try:
        os.closerange(3, 1024)
        # The application's own sockets reuse the numbers, each with one unread message.
        sockets = [end for _ in range(16) for end in socket.socketpair()]
        for end in sockets:
            end.send(b"application data")
        if mode == "asyncio":
            assert asyncio.run(fetch_async()) == (42,)
            # Drop the inherited reactor, but not the loop, whose descriptors are asyncio's.
            for key in loop._selector.get_map().values():
                key.data[0].cancel()
        else:
            assert fetch() == (42,)
        gc.collect()
        for end in sockets:
            assert os.read(end.fileno(), 100) == b"application data"
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.fixture(scope="module")
def wheel_directory(wheel, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_checked(sys.executable, "-m", "pip", "install", "--no-index", "--target", directory, wheel)
    # Only a wheel that contains the command has the command's dependencies and their features.
    assert run_checked(sys.executable, "-m", "rpool", "--version", cwd=directory).stdout
    return directory


@pytest.mark.parametrize("mode", ["threads", "asyncio"])
def test_child_connects_and_leaves_reused_descriptors_alone(wheel_directory, database, mode):
    environment = database.get_environment()
    run_checked(
        sys.executable, "-c", PROGRAM, mode, cwd=wheel_directory, env=environment, timeout=120
    )
