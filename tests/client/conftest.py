import pytest

import madgpu


@pytest.fixture
def client(db):
    """On the shared connection, whose worker has imported its framework already."""
    return madgpu.connect(db.connection, dataframes=False)


@pytest.fixture
def table(db):
    """The name of a table that does not exist, and is dropped afterwards."""
    yield "client_scratch"
    db.run("DROP TABLE IF EXISTS client_scratch")
