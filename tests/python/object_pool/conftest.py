import pytest

from support.wait import wait_until

from .recorder import Recorder


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture
def pool(recorder):
    with recorder.create_pool(max_size=1) as pool:
        yield pool
    wait_until(lambda: len(recorder.closed) >= len(recorder.created))
    recorder.assert_all_closed_once()
