import pytest

from tests.helpers.database import eventually


@pytest.fixture(scope="module")
def numbers(shared_db):
    """numbers(id, shop, x) has 3,000 rows in 6 shops."""
    eventually(shared_db.recovered)
    shared_db.run(
        "CREATE TABLE numbers AS SELECT id, id % 6 AS shop, id / 4::float8 AS x"
        " FROM generate_series(1, 3000) id" + shared_db.distributed("BY (id)")
    )
    return "numbers"


@pytest.fixture
def gpus_on_one_host(db, configure):
    """Gives the cluster this number of simulated GPUs in all."""

    def arrange(count):
        hostname = db.value("SELECT min(hostname) FROM madgpu.device_map()")
        configure(simulated_gpus=0)
        configure(hostname, simulated_gpus=count)

    return arrange


@pytest.fixture(scope="module")
def one_row(shared_db):
    eventually(shared_db.recovered)
    shared_db.run("CREATE TABLE one_row AS SELECT 1 AS id")
    return "one_row"
