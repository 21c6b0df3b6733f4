"""Every family of keras.applications is rebuilt from its JSON, with no package allowed."""

import keras
import numpy as np
import pytest

from madgpu.model.architecture.last_layers import last_layer
from madgpu.worker.workloads.keras.framework.keras_file import read_keras_file
from tests.helpers.networks import to_file

SMALLEST = (
    *("ConvNeXtTiny", "DenseNet121", "EfficientNetB0", "EfficientNetV2B0", "InceptionResNetV2"),
    *("InceptionV3", "MobileNet", "MobileNetV2", "MobileNetV3Small", "NASNetMobile", "ResNet50"),
    *("ResNet50V2", "VGG16", "VGG19", "Xception"),
)


def test_no_family_is_left_out():
    functions = [each for name, each in vars(keras.applications).items() if name[0].isupper()]
    tested = {getattr(keras.applications, name).__module__ for name in SMALLEST}
    assert {each.__module__ for each in functions} == tested


@pytest.mark.long
@pytest.mark.parametrize("name", SMALLEST)
def test_an_application_imports(name, tmp_path):
    model = getattr(keras.applications, name)(weights=None, input_shape=(75, 75, 3), classes=4)
    imported = read_keras_file(to_file(model), tmp_path)
    x = np.random.default_rng(0).uniform(0, 255, (1, 75, 75, 3)).astype("f4")
    np.testing.assert_allclose(imported.model(x), model(x), atol=1e-5)
    assert last_layer(imported.architecture, 0)
