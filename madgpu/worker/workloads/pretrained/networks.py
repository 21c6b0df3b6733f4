"""Loads each kind of model with its own library, which also tokenizes, pools and normalizes."""

from __future__ import annotations

import abc
import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.util import batch_to_device

from madgpu.common.errors import MadgpuError
from madgpu.model.pretrained import allow_lists
from madgpu.model.pretrained.description import Pretrained
from madgpu.model.pretrained.folder import refused
from madgpu.worker import failures
from madgpu.worker.workloads.pretrained.model_files import ModelFiles

# A row's inputs: a text, a query and a document, or a picture's file.
Item = Sequence[Any]
Numbers = NDArray[np.float32]

_LOCAL = {"local_files_only": True, "trust_remote_code": False}
_WEIGHTS = {"dtype": torch.float32, "use_safetensors": True}
# A picture costs about as much as a text of this many tokens.
_TOKENS_OF_A_PICTURE = 256
# This is the limit of a model that states none.
_MOST_TOKENS = 32_768
_TEXTS_AT_ONCE = 256


def _require_weights(missing: Iterable[str]) -> None:
    """transformers fills the weights that the files lack with random numbers."""
    if names := sorted(missing):
        raise refused(
            f"its files lack {len(names)} of its weights, such as {names[0]}",
            "choose a model that was trained for this task",
        )


def _loaded(kind: Any, path: str, optional: str | None, dtype: Any) -> tuple[Any, bool]:
    """Returns the network, and whether it also has the weights whose names contain `optional`."""
    settings = {**_LOCAL, **_WEIGHTS, "dtype": dtype}
    module, report = kind.from_pretrained(path, output_loading_info=True, **settings)
    missing = report["missing_keys"]
    _require_weights(name for name in missing if not (optional and optional in name))
    return module.eval(), not missing


def _check_weights(network: Any, path: str, optional: str | None = None) -> None:
    """sentence-transformers does not say which weights were missing, so this loads them again.

    In the files' own type the weights are only mapped, which takes little time and memory.
    """
    _loaded(type(network), path, optional, "auto")


class Network(abc.ABC):
    tokenizer: Any = None
    most_tokens = 0
    # How many numbers it gives for a row.
    size = 0

    def __init__(self, model: Pretrained, device: str) -> None:
        self.model, self.device = model, device

    @abc.abstractmethod
    def load(self, path: str, root: str) -> None:
        """`root` is the folder of the network itself, within the model's folder `path`."""

    @abc.abstractmethod
    def _forward(self, items: Sequence[Item], prefix: str) -> Any: ...

    def forward(self, items: Sequence[Item], prefix: str = "", half: bool = False) -> Numbers:
        with torch.inference_mode(), torch.autocast(self.device, torch.float16, enabled=half):
            found = self._forward(items, prefix)
        return np.asarray(found.float().cpu().numpy().reshape(len(items), -1))

    def lengths(self, items: Sequence[Item], prefix: str = "") -> list[int]:
        """Each row's number of tokens before it is cut."""
        if self.model.reads_pictures:
            return [_TOKENS_OF_A_PICTURE] * len(items)
        lengths: list[int] = []
        for start in range(0, len(items), _TEXTS_AT_ONCE):
            first, *second = map(list, zip(*items[start : start + _TEXTS_AT_ONCE]))
            encoded = self.tokenizer(
                [prefix + text for text in first],
                *second,
                return_attention_mask=False,
                return_token_type_ids=False,
                verbose=False,
            )
            lengths += map(len, encoded["input_ids"])
        return lengths

    def _use_tokenizer(self, tokenizer: Any, config: Any) -> None:
        positions = getattr(config, "max_position_embeddings", None) or _MOST_TOKENS
        positions -= 2 * (config.model_type in allow_lists.OFFSET_POSITIONS)
        self.most_tokens = tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
        self.tokenizer = tokenizer

    def _probabilities(self, logits: Any) -> Any:
        exclusive = self.model.classes and not self.model.multi_label
        return logits.softmax(-1) if exclusive else logits.sigmoid()


class TextEmbedder(Network):
    def load(self, path: str, root: str) -> None:
        self._module = SentenceTransformer(
            path, device=self.device, model_kwargs=dict(_WEIGHTS), **_LOCAL
        ).eval()
        network = self._module.transformers_model
        # The library does its own pooling.
        _check_weights(network, root, optional="pooler.")
        self._use_tokenizer(self._module.tokenizer, network.config)

    def _forward(self, items: Sequence[Item], prefix: str) -> Any:
        # These are the steps of the library's `encode` for one batch. That method also visits every
        # layer on each call, which adds a sixth to the time of a short text.
        inputs = self._module.preprocess([text for (text,) in items], prompt=prefix)
        outputs = self._module(batch_to_device(inputs, self.device))
        return outputs["sentence_embedding"][:, : self._module.truncate_dim]


class PairScorer(Network):
    def load(self, path: str, root: str) -> None:
        self._module = CrossEncoder(path, device=self.device, model_kwargs=dict(_WEIGHTS), **_LOCAL)
        network = self._module.transformers_model
        _check_weights(network, root)
        self._use_tokenizer(self._module.tokenizer, network.config)

    def _forward(self, items: Sequence[Item], prefix: str) -> Any:
        return self._module.predict(
            list(map(tuple, items)),
            batch_size=len(items),
            activation_fn=self._probabilities if self.model.classes else None,
            convert_to_tensor=True,
        )


class _PlainNetwork(Network):
    """A model that needs transformers alone."""

    def _open(self, kind: Any, root: str, optional: str | None = None) -> None:
        module, self._is_complete = _loaded(kind, root, optional, torch.float32)
        self._module = module.to(self.device)
        if self.model.reads_pictures:
            self._processor = transformers.AutoImageProcessor.from_pretrained(root, **_LOCAL)
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(root, **_LOCAL)
            self._use_tokenizer(tokenizer, module.config)

    def _outputs(self, items: Sequence[Item]) -> Any:
        if not self.model.reads_pictures:
            texts = [text for (text,) in items]
            inputs = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
            return self._module(**inputs.to(self.device))
        from madgpu.worker.workloads.pretrained import pictures

        # Only one picture at a time is in memory at its full size.
        pixels = [
            self._processor(pictures.decoded(file), return_tensors="pt")["pixel_values"].numpy()
            for (file,) in items
        ]
        return self._module(pixel_values=torch.from_numpy(np.concatenate(pixels)).to(self.device))


class Classifier(_PlainNetwork):
    def load(self, path: str, root: str) -> None:
        if self.model.reads_pictures:
            self._open(transformers.AutoModelForImageClassification, root)
        else:
            self._open(transformers.AutoModelForSequenceClassification, root)

    def _forward(self, items: Sequence[Item], prefix: str) -> Any:
        logits = self._outputs(items).logits
        is_regression = self._module.config.problem_type == "regression"
        return logits if is_regression else self._probabilities(logits)


class PictureEmbedder(_PlainNetwork):
    def load(self, path: str, root: str) -> None:
        self._open(transformers.AutoModel, root, optional="pooler.dense")

    def _forward(self, items: Sequence[Item], prefix: str) -> Any:
        outputs = self._outputs(items)
        # A ViT that was trained as a classifier has no pooler, and its head reads the first token.
        return outputs.pooler_output if self._is_complete else outputs.last_hidden_state[:, 0]


def _example(model: Pretrained) -> Item:
    if not model.reads_pictures:
        return ["a first try"] * len(model.inputs)
    # The machine of `make gpu-check` may lack Pillow, and texts do not need it.
    from madgpu.worker.workloads.pretrained import pictures

    return [pictures.blank_file()]


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The libraries raise errors of many classes.
        is_own = isinstance(error, MadgpuError) or failures.is_out_of_memory(error)
        if is_own or failures.log_cuda_error(error):
            raise
        raise refused(
            f"it does not load and run ({type(error).__name__}: {failures.summary(error)})",
            f"check that transformers {transformers.__version__} can run it",
        ) from None


def load(files: ModelFiles, device: str) -> Network:
    """Checks and loads the model, and tries it on one row."""
    model = files.model
    network: Network
    if model.embeds:
        network = (PictureEmbedder if model.reads_pictures else TextEmbedder)(model, device)
    else:
        network = (PairScorer if model.task == "cross-encoder" else Classifier)(model, device)
    with files.checked_folder() as (path, folder), _explaining():
        network.load(path, os.path.join(path, folder.root))
        network.size = network.forward([_example(model)]).shape[1]
    expected = model.size if model.embeds else len(model.classes) or 1
    if expected not in (0, network.size):
        raise refused(f"it gives {network.size} numbers, not {expected}", "import it again")
    return network
