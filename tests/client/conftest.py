import numpy as np
import pandas as pd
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


@pytest.fixture(scope="session")
def points():
    """Two clouds of points that any network tells apart."""
    random = np.random.default_rng(0)
    is_right = random.random(300) < 0.5
    return pd.DataFrame(
        {
            "Across, cm": random.normal(np.where(is_right, 5, -5)),
            "up": random.normal(size=300),
            "Side": np.where(is_right, "right", "left"),
        }
    )


@pytest.fixture(scope="session")
def points_table(shared_db, points):
    madgpu.connect(shared_db.connection).load(points.rename_axis("id"), "client_points", key="id")
    yield "client_points"
    shared_db.run("DROP TABLE client_points")


@pytest.fixture(scope="session")
def points_model(shared_db, points):
    madgpu.connect(shared_db.connection).fit(
        "client_model", points, "Side", epochs=8, batch_size=8, validation=points[:50], seed=1
    )
    yield "client_model"
    shared_db.run("DROP TABLE client_model")
