import re

import pytest

import rpool
from support.keeper import RPOOL
from support.terminal import Terminal

from .runner import run_rpool


def test_json_snapshot_has_exact_counters(keeper, database):
    assert keeper.stats() == []
    pool = rpool.Pool(database.dsn(keeper=keeper.socket), max_size=2)
    with pool.borrow() as first, pool.borrow() as second:
        first.execute("select 1")
        second.execute("select 2")
        with pytest.raises(rpool.PoolTimeout):
            pool.borrow(timeout=0.05).__enter__()
        [snapshot] = keeper.stats()
        assert snapshot.keys() - pool.stats().keys() == {"name", "min_size", "max_size"}
    expected = {"max_size": 2, "borrowed": 2, "idle": 0, "borrows": 2, "opened": 2, "timeouts": 1}
    assert {key: snapshot[key] for key in expected} == expected
    assert snapshot["name"] == f"{database.user}@127.0.0.1:{database.port}/{database.dbname}"


def test_live_view_tracks_pools_and_survives_keeper_restart(keeper, database):
    with Terminal([RPOOL, "top", "--socket", keeper.socket], columns=120) as terminal:
        terminal.wait_for("No pools yet")
        small, large = (rpool.Pool(database.dsn(keeper=keeper.socket), max_size=n) for n in (3, 7))
        with small.borrow(), large.borrow(), large.borrow() as conn:
            assert re.search(r"^> rpool@.* 1/3 ", terminal.wait_for("used, peak 1"), re.MULTILINE)
            terminal.wait_for(" 2/7 ")
            terminal.press_key("Down")
            terminal.wait_for("used, peak 2")
            terminal.wait_for("Borrows 2, timeouts 0")
            conn.execute("listen channel")
            terminal.wait_for("Revocations 0, pinned for listen 1")
        terminal.run_tmux("resize-window", "-x", 80, "-y", 24)
        assert f"/{database.dbname}#2 " in terminal.wait_for("> rpool@127.…")
        terminal.run_tmux("resize-window", "-x", 5, "-y", 2)
        terminal.run_tmux("resize-window", "-x", 200, "-y", 50)
        keeper.kill()
        terminal.wait_for("Connection refused")
        keeper.start()
        terminal.wait_for("No pools yet")
        terminal.press_key("q")
        terminal.wait_for("exit status 0")


def test_missing_socket_or_terminal_is_reported(keeper):
    missing = run_rpool("top", "--json", "--socket", keeper.directory / "none.sock")
    assert missing.returncode == 1
    assert "none.sock" in missing.stderr
    assert "needs a terminal" in run_rpool("top", "--socket", keeper.socket).stderr
