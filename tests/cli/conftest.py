import pytest

from support.keeper import Keeper


@pytest.fixture
def keeper():
    with Keeper(metrics=True) as keeper:
        yield keeper
