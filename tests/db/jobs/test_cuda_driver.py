"""Workers on a GPU that NVML lists and CUDA's driver shows, but that no framework can open."""

import psycopg
import pytest

from tests.helpers import cuda_stand_in
from tests.helpers.database import eventually

# JAX without its plug-in leaves the driver alone. TensorFlow would ask it for more than it has.
OPTIONS = {"backend": "jax", "hidden_units": []}


@pytest.mark.parametrize(
    ("gpu", "cause"),
    [(cuda_stand_in.GPU, "jax cannot open it"), (cuda_stand_in.CRASHING_GPU, "crashed")],
)
def test_a_new_worker_takes_over_on_the_cpu(db, with_driver, iris, gpu, cause):
    other = with_driver(gpu)
    assert other.fit("taken_over", iris, "species", epochs=1, **OPTIONS)["cpu_workers"] == 1
    assert other.said(f"cannot use {gpu}: ") and other.said(cause)
    assert len(other.predict("taken_over", iris, backend="jax")) == 150
    with pytest.raises(psycopg.errors.InsufficientResources, match=cause):
        other.fit("taken_over", iris, "species", device="gpu", **OPTIONS)

    backends = other.backend_pids()
    other.later("fit", "taken_over", iris, "species", epochs=10**6, **OPTIONS)
    (job,) = eventually(lambda: db.rows("SELECT * FROM madgpu.jobs WHERE epoch > 0"))
    assert [worker["gpu_uuid"] for worker in db.workers_of(backends)] == [""]
    assert (job["gpu_uuids"], db.value("SELECT load FROM madgpu.gpus")) == ([], 0)


def test_a_driver_that_the_import_has_started_is_not_inherited(with_driver, iris):
    other = with_driver(CUDA_STAND_IN_STARTS_ON_LOAD="1")
    # The worker gets as far as the framework, so the driver has started for it.
    with pytest.raises(psycopg.errors.InsufficientResources, match="jax cannot open it"):
        other.fit("not_inherited", iris, "species", device="gpu", **OPTIONS)
