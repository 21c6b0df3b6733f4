"""Keeps recurrent layers away from cuDNN where Keras's use of it fails or gives other answers."""

from __future__ import annotations

from typing import Any

import keras

from madgpu.worker.workloads.keras.framework import private


def layers_with_cudnn(model: Any) -> list[Any]:
    """Returns all LSTM and GRU layers, also inside sub-models, wrappers and users' own layers."""
    kinds = keras.layers.LSTM, keras.layers.GRU
    return [layer for layer in private.all_layers(model) if isinstance(layer, kinds)]


def restrict_cudnn(model: Any) -> None:
    on_jax = keras.backend.backend() == "jax"
    for layer in layers_with_cudnn(model):
        # JAX's cuDNN kernel treats every array as float32.
        if on_jax and layer.compute_dtype != "float32":
            layer.use_cudnn = False
        # On JAX, Keras 3.16 returns a backward layer's steps from cuDNN in the opposite order to
        # the CPU's.
        _guard(layer, wrong_order=on_jax and layer.go_backwards and layer.return_sequences)


def _guard(layer: Any, wrong_order: bool) -> None:
    """Makes the layer avoid cuDNN in any call that has a mask, and always if `wrong_order`.

    Whether a mask reaches the layer is known only when it is called. cuDNN takes a mask only if
    every row has at least one step, and all its padding at the end. An empty text or a NULL breaks
    that rule, so cuDNN is never given a mask.
    """
    unguarded, allowed = layer.inner_loop, layer.use_cudnn

    def inner_loop(sequences: Any, initial_state: Any, mask: Any, training: bool = False) -> Any:
        masked = any(each is not None for each in keras.tree.flatten(mask))
        if masked:
            # Only cuDNN keeps XLA from compiling the layer, and a masked call does not use it.
            layer.supports_jit = True
        layer.use_cudnn = False if masked or wrong_order else allowed
        try:
            return unguarded(sequences, initial_state, mask, training)
        finally:
            layer.use_cudnn = allowed

    layer.inner_loop = inner_loop
