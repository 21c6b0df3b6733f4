import io
import json
import struct
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import layers

from madgpu.common import limits
from madgpu.common.errors import MadgpuError
from madgpu.worker.workloads.keras.framework.building import assign_keras2_weights, build_model
from madgpu.worker.workloads.keras.framework.keras_file import (
    read_keras_file,
    with_scalings,
    write_keras_file,
)
from tests.helpers import paths

WEIGHTS = "model.weights.h5"
BIAS = "layers/dense/vars/1"


@pytest.fixture
def directory(tmp_path):
    path = tmp_path / "private"
    path.mkdir()
    yield str(path)
    assert not list(path.iterdir())


def sample(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def assert_close(actual, expected):
    for one, other in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        one, other = keras.ops.convert_to_numpy(one), keras.ops.convert_to_numpy(other)
        np.testing.assert_allclose(one, other, atol=1e-5)


def saved_by_keras(model, folder):
    model.save(folder / "model.keras")
    return (folder / "model.keras").read_bytes()


def loaded_by_keras(data, folder):
    (folder / "exported.keras").write_bytes(data)
    return keras.saving.load_model(folder / "exported.keras")


def small_model():
    return keras.Sequential([keras.Input((3,)), layers.Dense(2, activation="softmax")])


def exported(model, scalings, notes, directory):
    order, unscaled = list(range(len(scalings))), [None] * len(model.outputs)
    return write_keras_file(with_scalings(model, scalings, unscaled, order), notes, directory)


def test_an_export_scales_its_inputs_and_imports_again(directory, tmp_path):
    image, plain, divided = keras.Input((2, 2)), keras.Input((1,)), keras.Input((2,))
    joined = layers.Concatenate()([layers.Flatten()(image), plain, divided])
    model = keras.Model([image, plain, divided], [layers.Dense(2)(joined), layers.Dense(1)(joined)])
    scale, offset = np.array([1.0, 2, 3, 4]), np.array([0.0, -1, 1, 5])
    scalings = [(scale.tolist(), offset.tolist()), None, ([0.5], [0.0])]
    rows = [sample(3, 2, 2), sample(3, 1), sample(3, 2)]
    scaled = (rows[0].reshape(3, 4) * scale + offset).reshape(3, 2, 2)
    expected = model([scaled, rows[1], rows[2] / 2])

    data = exported(model, scalings, {"classes": ["é"]}, directory)
    assert_close(loaded_by_keras(data, tmp_path)(rows), expected)
    _, imported, compile_params, notes, _ = read_keras_file(data, directory)
    assert_close(imported(rows), expected)
    assert (compile_params, notes) == (None, {"classes": ["é"]})

    again = exported(imported, [None, ([1.0], [1.0]), None], {}, directory)
    assert_close(read_keras_file(again, directory)[1]([rows[0], rows[1] - 1, rows[2]]), expected)


@pytest.mark.parametrize(("scaling", "factor"), [(None, 1), (([2.0], [0.0]), 2)])
def test_an_export_does_not_need_madgpu(scaling, factor, directory, tmp_path):
    model = build_model(json.loads(small_model().to_json()), [[3]])
    data = exported(model, [scaling], {}, directory)
    assert b"madgpu" not in zipfile.ZipFile(io.BytesIO(data)).read("config.json")
    assert_close(loaded_by_keras(data, tmp_path)(sample(2, 3)), model(sample(2, 3) * factor))


@pytest.mark.parametrize("name", ["convolution", "hard_sigmoid", "attention", "nested"])
def test_a_converted_keras_2_model_exports_and_imports(name, directory, tmp_path):
    case = json.loads((paths.CASES / "keras2_models.json").read_text())[name]
    model = build_model(case["architecture"], [])
    assign_keras2_weights(model, np.array(case["weights"], "float32"))
    data = exported(model, [([0.5], [0.0])], {}, directory)
    rows = np.array(case["inputs"][0], "float32") * 2
    for loaded in (loaded_by_keras(data, tmp_path), read_keras_file(data, directory)[1]):
        assert_close(loaded(rows), [np.array(output) for output in case["outputs"]])


def test_a_model_trained_elsewhere(directory, tmp_path):
    rows = sample(8, 4, 2) * 3 + 1
    normalization = layers.Normalization()
    normalization.adapt(rows)
    block = keras.Sequential([layers.Dense(2), layers.BatchNormalization(), layers.Dropout(0.1)])
    original = keras.Sequential(
        [
            keras.Input((None, 2)),
            normalization,
            layers.TimeDistributed(layers.Dense(2)),
            layers.Bidirectional(layers.GRU(2)),
            block,
            layers.Dense(1, activation="sigmoid"),
        ]
    )
    metrics = ["accuracy", keras.metrics.AUC(name="pr", curve="PR")]
    optimizer = keras.optimizers.SGD(0.5)
    original.compile(optimizer, "binary_crossentropy", metrics=metrics, run_eagerly=True)
    original.train_on_batch(rows, np.ones((8, 1)))

    architecture, model, params, notes, dropped = read_keras_file(
        saved_by_keras(original, tmp_path), directory
    )
    assert_close(model(rows), original(rows))
    rebuilt = build_model(architecture, [[4, 2]])
    assert [(w.name, w.shape) for w in rebuilt.weights] == [
        (w.name, w.shape) for w in model.weights
    ]
    assert params["optimizer"]["config"]["learning_rate"] == 0.5
    assert params["loss"][0]["class_name"] == "BinaryCrossentropy"
    assert [metric["config"]["name"] for metric in params["metrics"]] == ["accuracy", "pr"]
    assert notes is None and "optimizer's state" in dropped[0]


def test_a_mixed_precision_model_keeps_its_optimizer(directory, tmp_path):
    original = keras.Sequential([keras.Input((3,)), layers.Dense(2, dtype="mixed_float16")])
    original.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Lion()), "mse")
    _, model, params, _, _ = read_keras_file(saved_by_keras(original, tmp_path), directory)
    assert model.outputs[0].dtype == "float16"
    assert params["optimizer"]["class_name"] == "Lion"


def test_a_custom_loss_is_left_behind(directory, tmp_path):
    def own_loss(labels, outputs):
        return labels - outputs

    model = small_model()
    model.compile("adam", own_loss)
    found = read_keras_file(saved_by_keras(model, tmp_path), directory)
    assert found.compile_params["loss"] is None and found.compile_params["optimizer"]
    assert [text for text in found.dropped if "its loss" in text]


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    data = saved_by_keras(small_model(), tmp_path_factory.mktemp("model"))
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in members.items():
            if content is not None:
                archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"../outside": b""}, 'holds "../outside"'),
        ({"assets/layers/lookup/vocabulary.txt": b"a"}, "without assets"),
        ({WEIGHTS: None, "model.weights.npz": b""}, 'holds "model.weights.npz"'),
        ({WEIGHTS: None}, "has no model.weights.h5"),
        ({WEIGHTS: b"not HDF5"}, "cannot read the weights"),
        ({"config.json": b"\xff{"}, "invalid JSON"),
        ({"config.json": b"[]"}, "not a JSON object"),
        ({"config.json": b" " * (limits.ARCHITECTURE_BYTES + 1)}, "unpacks to 16,777,217 bytes"),
        (
            {"config.json": b'{"class_name": "Sequential", "config": [{"class_name": "Lambda"}]}'},
            '"Lambda" is not allowed',
        ),
        (
            {"config.json": b'{"class_name": "Sequential", "config": [{"class_name": "ReLU"}]}'},
            "never built",
        ),
        ({f"assets/{number}/": b"" for number in range(10_001)}, "too many members"),
    ],
)
def test_bad_archives(changes, message, members, directory):
    with pytest.raises(MadgpuError, match=message):
        read_keras_file(zipped({**members, **changes}), directory)


def test_other_kinds_of_file(members, directory):
    understated = bytearray(zipped({"config.json": b" " * 10**7}))
    struct.pack_into("<I", understated, understated.rindex(b"PK\x01\x02") + 24, 10)
    for data, message in [
        (members[WEIGHTS], "legacy .h5 file"),
        (b"", "not a readable .keras file"),
        (zipped(members)[:-30], "not a readable .keras file"),
        (bytes(understated), "not a readable .keras file"),
        (zipped(members, zipfile.ZIP_BZIP2), "unsupported compression"),
    ]:
        with pytest.raises(MadgpuError, match=message):
            read_keras_file(data, directory)


def virtual(file, other):
    layout = h5py.VirtualLayout((2,), "f4")
    layout[:] = h5py.VirtualSource(other, "values", (2,))
    file.create_virtual_dataset(BIAS, layout)


def setting(value):
    return lambda file, other: file.__setitem__(BIAS, value(file, other))


def dataset(**arguments):
    return lambda file, _: file.create_dataset(BIAS, **arguments)


@pytest.mark.parametrize(
    ("replace_bias", "message"),
    [
        (setting(lambda _, other: h5py.ExternalLink(other, "values")), "is a link"),
        (setting(lambda *_: h5py.SoftLink("/layers/dense/vars/0")), "is a link"),
        (setting(lambda file, _: file["layers"]), "too many entries or levels"),
        (setting(lambda *_: np.dtype("f4")), "is not an array"),
        (
            lambda file, other: file.create_dataset(BIAS, (2,), "f4", external=[(other, 0, 8)]),
            "stored in another file",
        ),
        (virtual, "stored in another file"),
        (dataset(data=[1.0, 2.0], compression="gzip"), "compressed"),
        (dataset(shape=(10**11,), dtype="f4"), "more data than the file holds"),
        (dataset(data=["a", "b"]), "not an array of numbers"),
        (dataset(data=[1.0, np.nan]), "NaN or infinity"),
        (dataset(data=[1.0, 2.0, 3.0]), "do not fit its architecture"),
        (lambda *_: None, "do not fit its architecture"),
    ],
)
def test_bad_weights(replace_bias, message, members, directory, tmp_path):
    other, path = str(tmp_path / "other.h5"), tmp_path / WEIGHTS
    with h5py.File(other, "w") as file:
        file["values"] = np.ones(2, "f4")
    path.write_bytes(members[WEIGHTS])
    with h5py.File(path, "r+") as file:
        del file[BIAS]
        replace_bias(file, other)
    with pytest.raises(MadgpuError, match=message):
        read_keras_file(zipped({**members, WEIGHTS: path.read_bytes()}), directory)
