import pytest

from tests.router.support import engine, route, wait_for_events


@pytest.fixture(scope="package")
def engines():
    with engine() as first, engine() as second:
        yield [first, second]


@pytest.fixture(scope="package")
def router(engines):
    with route(engines, "--static-aliases", "gpt-4:wagon") as running:
        wait_for_events(running)
        yield running
