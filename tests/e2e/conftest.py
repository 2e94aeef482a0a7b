"""A module's `shared` fixture is a desk or a bench that its tests share. These make it ready for one test."""

import pytest


@pytest.fixture
def place():
    """Where the desk's tool runs, unless the test is parametrised over it."""
    return "http"


@pytest.fixture
def desk(shared, place):
    return shared.reset(place)


@pytest.fixture
def bench(shared):
    return shared.reset()
