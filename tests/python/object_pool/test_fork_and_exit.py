"""Object pools: forks and the interpreter's exit."""

import pytest

from support.process import run_python_source

pytestmark = pytest.mark.direct


def test_exit_closes_idle_objects_in_each_process_only_for_itself():
    source = """
        import os, sys, rpool

        class Resource:
            def __init__(self):
                self.process = process

            def __del__(self, getpid=os.getpid, parent=os.getpid(), write=os.write):
                if self.process == "parent" and getpid() != parent:
                    write(1, b"finalized in the child")

        process = "parent"
        close = lambda resource: os.write(1, f"{process} closes {resource.process};".encode())
        pool = rpool.ObjectPool(Resource, close=close)
        with pool.borrow():
            pool.release(pool.borrow())
            if os.fork() == 0:
                process = "child"
                pool.release(pool.borrow())
                sys.exit()
            os.wait()
    """
    assert run_python_source(source) == "child closes child;" + 2 * "parent closes parent;"


@pytest.mark.parametrize("name", ["create", "check", "reset"])
def test_exit_status_is_zero_while_a_callback_hangs(name):
    source = """
        import sys, threading, time, rpool

        entered = threading.Event()

        def hang(*_, sleep=time.sleep):
            entered.set()
            while True:
                sleep(0.001)

        class SlowFinalization:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)

        def borrow_repeatedly():
            while True:
                pool.release(pool.borrow())

        pool = rpool.ObjectPool(**{"create": object, sys.argv[1]: hang})
        threading.Thread(target=borrow_repeatedly, daemon=True).start()
        assert entered.wait(60)
        sys.modules["slow_finalization"] = SlowFinalization()
        print("exiting")
    """
    assert run_python_source(source, name) == "exiting\n"


def test_use_during_finalization_does_not_block_the_exit():
    source = """
        import os, sys, rpool

        class Service:
            def __init__(self):
                self.pool = rpool.ObjectPool(object)
                self.lease = self.pool.borrow()

            def __del__(self, write=os.write):
                try:
                    self.pool.borrow()
                except RuntimeError:
                    self.pool.close()
                    write(1, b"refused")

        sys.modules["service"] = Service()
    """
    assert run_python_source(source) == "refused"


def test_child_forked_inside_a_loop_closes_only_its_own_objects():
    source = """
        import asyncio, os, rpool

        async def use_pool(borrow_count):
            for _ in range(borrow_count):
                async with pool.borrow():
                    pass
            await pool.close()

        async def main():
            await pool.release(await pool.borrow())
            for borrow_count in (0, 1):
                if os.fork() == 0:
                    asyncio.run(use_pool(borrow_count))
                    os._exit(0)
                assert os.wait()[1] == 0

        close = lambda creator_pid: print(creator_pid == os.getpid(), flush=True)
        pool = rpool.AsyncObjectPool(os.getpid, close=close)
        asyncio.run(main())
    """
    assert run_python_source(source) == "True\nTrue\n"
