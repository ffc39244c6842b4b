import pytest

from tests.server.serving import served


@pytest.fixture(scope="module")
def server(tiny):
    with served(tiny.paths[0], key="secret", origins=("http://localhost:3000",)) as running:
        yield running
