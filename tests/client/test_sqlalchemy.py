"""SQLAlchemy's engines and connections as the client's connection."""

import pytest
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict

import madgpu
from madgpu import MadgpuError


@pytest.fixture
def engine_of(dsn):
    engines = []

    def engine_of(driver):
        url, arguments = f"postgresql+{driver}://", conninfo_to_dict(dsn)
        engines.append(sqlalchemy.create_engine(url, connect_args=arguments, pool_size=1))
        return engines[-1]

    yield engine_of
    for engine in engines:
        engine.dispose()


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_with_an_engine_each_call_commits(engine_of, db, table, driver):
    engine = engine_of(driver)
    with madgpu.connect(engine, dataframes=False) as client:
        client.load([{"a": {"b": 1}}], table)
        assert db.rows(f"SELECT * FROM {table}") == [{"a": {"b": 1}}]
        assert client.query(f"SELECT * FROM {table}") == [{"a": {"b": 1}}]
    assert engine.pool.checkedout() == 0
    with engine.connect() as connection:
        assert not connection.connection.driver_connection.autocommit


def test_a_connection_commits_and_rolls_back_the_clients_work(engine_of, db, table):
    with engine_of("psycopg").connect() as connection:
        with madgpu.connect(connection) as client:
            client.load({"a": [1]}, table)
            assert not db.exists(table)
            connection.commit()
            client.load({"a": [2]}, table, append=True)
            connection.rollback()
            client.load({"a": [3]}, table, append=True)
        connection.commit()
    assert db.column(f"SELECT a FROM {table} ORDER BY a") == [1, 3]
    with pytest.raises(MadgpuError, match="connection is closed"):
        client.query("SELECT 1")


def test_a_transaction_of_another_driver_cannot_be_joined(engine_of):
    with (
        engine_of("psycopg2").connect() as connection,
        pytest.raises(MadgpuError, match=r"postgresql\+psycopg:// URL, or pass the engine"),
    ):
        madgpu.connect(connection)
