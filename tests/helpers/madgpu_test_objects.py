"""A package of custom Keras objects, as a DBA would allow one."""

import keras
import scipy.special
from keras import ops

register = keras.saving.register_keras_serializable("sample")


@register
class Gated(keras.layers.Layer):
    def __init__(self, units, inner=None, kernel_initializer="glorot_uniform", **kwargs):
        super().__init__(**kwargs)
        self.units = units
        self.inner = keras.layers.deserialize(inner) if isinstance(inner, dict) else inner
        self.kernel_initializer = keras.initializers.get(kernel_initializer)

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 2 * self.units), self.kernel_initializer)

    def call(self, x):
        values, gates = ops.split(ops.matmul(x, self.kernel), 2, axis=-1)
        # A library that workers do not load otherwise.
        gated = values * ops.sigmoid(gates) * float(scipy.special.gamma(2))
        return self.inner(gated) if self.inner else gated

    def get_config(self):
        own = {"inner": self.inner, "kernel_initializer": self.kernel_initializer}
        return {
            **super().get_config(),
            "units": self.units,
            **keras.saving.serialize_keras_object(own),
        }


@register
class Pinball(keras.losses.Loss):
    def __init__(self, quantile=0.5, **kwargs):
        super().__init__(**kwargs)
        self.quantile = quantile

    def call(self, y_true, y_pred):
        error = y_true - y_pred
        return ops.mean(ops.maximum(self.quantile * error, (self.quantile - 1) * error), axis=-1)

    def get_config(self):
        return {**super().get_config(), "quantile": self.quantile}


@register
def brier(y_true, y_pred):
    return ops.sum(ops.square(y_true - y_pred), axis=-1)


@register
def by_number(y_true, y_pred):
    """It takes class numbers, and would take one-hot rows without an error."""
    chosen = ops.take_along_axis(y_pred, ops.cast(y_true, "int32"), axis=1)
    return -ops.log(chosen[:, 0])


@register
class Covered(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(ops.cast(y_true <= y_pred, "float32"), sample_weight)


@register
class WorstError(keras.metrics.Metric):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.worst = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.worst.assign(ops.maximum(self.worst, ops.max(ops.abs(y_true - y_pred))))

    def result(self):
        return self.worst


@register
class Stopping(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, rate, steps):
        self.rate, self.steps = rate, steps

    def __call__(self, step):
        return ops.where(step < self.steps, self.rate, 0.0)

    def get_config(self):
        return {"rate": self.rate, "steps": self.steps}
