"""Makes Keras optimizers, losses and metrics from canonical compile parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras import ops

from madgpu.errors import MadgpuError
from madgpu.model.compile.params import (
    check_compile_params,
    default_learning_rate,
    expects_logits,
    loss_family,
)
from madgpu.worker.keras import fused_adam
from madgpu.worker.keras.errors import explained

# Each pair measures the same thing, from one-hot labels and from class numbers.
_SPARSE_TWINS = {
    "CategoricalAccuracy": "SparseCategoricalAccuracy",
    "TopKCategoricalAccuracy": "SparseTopKCategoricalAccuracy",
    "CategoricalCrossentropy": "SparseCategoricalCrossentropy",
}
_ONE_HOT_TWINS = {sparse: one_hot for one_hot, sparse in _SPARSE_TWINS.items()}
_ACCURACIES = {
    "sparse": "SparseCategoricalAccuracy",
    "categorical": "CategoricalAccuracy",
    "binary": "BinaryAccuracy",
}
_F_SCORES = ("F1Score", "FBetaScore")
# These compare probabilities with thresholds.
_THRESHOLDED = (
    *_F_SCORES,
    *("AUC", "Precision", "Recall", "PrecisionAtRecall", "RecallAtPrecision"),
    *("SensitivityAtSpecificity", "SpecificityAtSensitivity"),
    *("TruePositives", "TrueNegatives", "FalsePositives", "FalseNegatives"),
)


def make_optimizer(obj: Mapping[str, Any]) -> keras.optimizers.Optimizer:
    checked = check_compile_params({"optimizer": obj})["optimizer"]
    class_name, config = checked["class_name"], checked["config"]
    schedules = keras.optimizers.schedules
    rate = config.pop("learning_rate", default_learning_rate(class_name))
    with explained(f"cannot make the optimizer {class_name}"):
        if isinstance(rate, dict):
            rate = getattr(schedules, rate["class_name"])(**rate["config"])
        elif "decay" in config:
            # Keras 2's meaning: rate / (1 + decay * step).
            rate = schedules.InverseTimeDecay(rate, decay_steps=1, decay_rate=config.pop("decay"))
        optimizer = getattr(keras.optimizers, class_name)(learning_rate=rate, **config)
    if isinstance(optimizer, keras.optimizers.Adam):
        fused_adam.fuse(optimizer)
    return optimizer


def make_loss(obj: Mapping[str, Any]) -> keras.losses.Loss:
    checked = check_compile_params({"loss": [obj]})["loss"][0]
    with explained(f"cannot make the loss {checked['class_name']}"):
        return getattr(keras.losses, checked["class_name"])(**checked["config"])


def make_metric(obj: Mapping[str, Any], loss_obj: Mapping[str, Any]) -> keras.metrics.Metric:
    """A metric that takes the same labels and model outputs as the loss does."""
    checked = check_compile_params({"metrics": [obj], "loss": [loss_obj]})
    metric, loss = checked["metrics"][0], checked["loss"][0]
    class_name, config = metric["class_name"], metric["config"]
    family, logits = loss_family(loss), expects_logits(loss)

    if class_name == "accuracy":
        if family == "regression":
            raise MadgpuError(
                f"accuracy needs a classifier, but the loss {loss['class_name']} means"
                " regression; use a metric such as mae, or a cross-entropy loss"
            )
        class_name = _ACCURACIES[family]
    elif family == "binary" and class_name in ("CategoricalAccuracy", "SparseCategoricalAccuracy"):
        # Over a single output, the largest is always the first.
        class_name = "BinaryAccuracy"
    twins = _SPARSE_TWINS if family == "sparse" else _ONE_HOT_TWINS
    class_name = twins.get(class_name, class_name)

    if logits and class_name == "BinaryAccuracy":
        config.setdefault("threshold", 0.0)
    if logits and class_name.endswith("Crossentropy"):
        config.setdefault("from_logits", True)
    if class_name in _F_SCORES:
        # Keras's defaults give one number a class, and call a single output always positive.
        config.setdefault("average", "macro")
        if family == "binary":
            config.setdefault("threshold", 0.5)

    metric_class = getattr(keras.metrics, class_name)
    squash = None
    if class_name in _THRESHOLDED and logits:
        config.pop("from_logits", None)
        squash = ops.sigmoid if family == "binary" else ops.softmax
    one_hot = family == "sparse" and class_name not in _ONE_HOT_TWINS
    if squash or one_hot:
        whole_rows = class_name in _F_SCORES or bool(config.keys() & {"class_id", "top_k"})
        positive_only = class_name in _THRESHOLDED and not whole_rows
        metric_class = _adapted(metric_class, squash, one_hot, positive_only)
    with explained(f"cannot make the metric {config['name']}"):
        return metric_class(**config)


def _adapted(
    metric_class: Any, squash: Callable[[Any], Any] | None, one_hot: bool, positive_only: bool
) -> Any:
    """A subclass that first turns logits into probabilities and class numbers into one-hot rows."""

    def update_state(self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        y_true, y_pred = ops.convert_to_tensor(y_true), ops.convert_to_tensor(y_pred)
        if squash:
            y_pred = squash(y_pred)
        if one_hot and tuple(y_true.shape[1:]) != tuple(y_pred.shape[1:]):
            classes = y_pred.shape[-1]
            if len(y_true.shape) == len(y_pred.shape):
                y_true = ops.squeeze(y_true, -1)
            y_true = ops.one_hot(ops.cast(y_true, "int32"), classes)
            # With two classes, precision and its kin are by custom those of the second.
            if classes == 2 and positive_only:
                y_true, y_pred = y_true[..., 1:], y_pred[..., 1:]
        return metric_class.update_state(self, y_true, y_pred, sample_weight=sample_weight)

    return type(metric_class.__name__, (metric_class,), {"update_state": update_state})
