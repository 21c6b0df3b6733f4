"""PyTorch: its device, and a loop of eager steps."""

from __future__ import annotations

import os
from typing import Any

from madgpu.protocol import Launch
from madgpu.worker.data.batches import Chunk
from madgpu.worker.data.shard import Rows
from madgpu.worker.keras.steps import Objective, Outcome, Steps, flatten, unwrap


def open_framework(launch: Launch, use_gpu: bool) -> bool:
    import torch

    torch.set_num_threads(launch.threads)
    opened = use_gpu and torch.cuda.is_available() and torch.cuda.device_count() == 1
    device = "cuda" if opened else "cpu"
    # Without it, an import of Keras that is still to come would look for devices itself.
    os.environ["KERAS_TORCH_DEVICE"] = device
    from madgpu.worker.keras import private

    private.set_torch_device(device)
    if opened:
        torch.cuda.set_per_process_memory_fraction(launch.memory_limit_mb / launch.memory_mb)
        torch.ones(2, device="cuda")
    return bool(opened)


class TorchSteps(Steps):
    def _pass(self, chunk: Chunk, batch_size: int, training: bool) -> Outcome:
        import keras
        import torch

        model, loss, batches = self._model, 0.0, []
        tensors = list(map(keras.ops.convert_to_tensor, chunk.arrays))
        weights = model.trainable_weights if training else []
        for start in range(0, len(chunk), batch_size):
            x, y, row_weights = chunk.parts([t[start : start + batch_size] for t in tensors])
            with torch.set_grad_enabled(bool(weights)):
                outputs = flatten(model(unwrap(x), training=training))
                total, reported = self._objective(outputs, y, row_weights, model.losses)
            if weights:
                values = [weight.value for weight in weights]
                gradients = torch.autograd.grad(total, values, allow_unused=True)
                with torch.no_grad():
                    self._optimizer.apply(list(gradients), weights)
            loss = loss + reported.detach().double() * len(x[0])
            batches.append([output.detach().float() for output in outputs])
        return Outcome(float(loss), [torch.cat(each).cpu().numpy() for each in zip(*batches)])

    def _forward(self, inputs: list[Rows]) -> list[Any]:
        import keras
        import torch

        with torch.no_grad():
            tensors = list(map(keras.ops.convert_to_tensor, inputs))
            outputs = flatten(self._model(unwrap(tensors), training=False))
        return [output.float().cpu().numpy() for output in outputs]


def steps_for(model: Any, optimizer: Any, objective: Objective) -> Steps:
    return TorchSteps(model, optimizer, objective)
