"""Finds out what kind of model a folder's files make, and refuses what is unsafe or unsupported.

The client runs these checks for a quick answer. Each process that loads a model runs them again,
because a model's table can be written by hand.
"""

from __future__ import annotations

import json
import posixpath
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from madgpu.common import limits
from madgpu.common.errors import NOT_SUPPORTED, MadgpuError
from madgpu.common.options import shown
from madgpu.model.description import Json
from madgpu.model.pretrained import allow_lists

_SUPPORTED = (
    "madgpu runs text embedders, text and picture classifiers, picture embedders and "
    "cross-encoders; see docs/pretrained.md"
)
_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification")
_BACKBONES = ("Model", "ForMaskedLM", "ForPreTraining", "ForMaskedImageModeling")
_FORWARD_CALLS = [
    {"text": {"method": "forward", "method_output_name": output}}
    for output in ("last_hidden_state", "logits")
]


def refused(cause: str, remedy: str = "choose another model") -> MadgpuError:
    return MadgpuError(f"the model is refused, because {cause}; {remedy}", NOT_SUPPORTED)


def is_settings(name: str) -> bool:
    """Whether the file is JSON that says how to load the model, and is not a vocabulary."""
    vocabularies = ("tokenizer.json", "vocab.json", "added_tokens.json")
    return name.endswith(".json") and posixpath.basename(name) not in vocabularies


def require_allowed_file(name: object) -> None:
    if not (isinstance(name, str) and allow_lists.FILE.fullmatch(name)):
        raise refused(
            f"it names the file {shown(name)}, which is not one of the settings, vocabularies or "
            "safetensors files inside its folder"
        )


def _cleaned(settings: Json, name: str) -> Json:
    if settings.get("auto_map"):
        raise refused(f"its {name} asks to run the author's own code, which madgpu never does")
    if settings.get("quantization_config"):
        raise refused("it is quantized", "import the original model")
    cleaned = {}
    for key, value in settings.items():
        allowed = allow_lists.CLASS_KEYS.get(key)
        if allowed and value is not None and not allowed.fullmatch(str(value)):
            raise refused(f"its {name} names the class {shown(value)}, which is not allowed")
        if key in ("prompts", "id2label", "label2id"):
            cleaned[key] = value
        elif not allow_lists.DROPPED_KEY.fullmatch(key):
            cleaned[key] = _cleaned(value, name) if isinstance(value, dict) else value
    return cleaned


class Kind(NamedTuple):
    task: str
    reads_pictures: bool
    # This is empty for an embedder, and for a model that gives one number.
    classes: list[str]
    # Whether a row may belong to several classes at once.
    multi_label: bool = False


class Folder:
    """The files that a model needs, out of those that are there."""

    def __init__(self, names: Collection[str], read: Callable[[str], bytes]) -> None:
        self._names, self._read = names, read
        self._modules = self._listed_modules()
        # The subfolder of the network itself, which is usually the folder.
        self.root = self._modules[0][0] if self._modules else ""
        places = {"", *(path for path, _ in self._modules)}
        self.files = sorted(
            name
            for name in names
            if allow_lists.FILE.fullmatch(name) and posixpath.dirname(name) in places
        )

    def _load(self, name: str, kind: type = dict) -> Any:
        if name not in self._names:
            return kind()
        try:
            value = json.loads(self._read(name))
        except (ValueError, RecursionError) as error:
            raise refused(f"its {name} is not JSON ({error})", "repair that file") from None
        if not isinstance(value, kind):
            raise refused(f"its {name} has the wrong form", "repair that file")
        return value

    def settings(self, name: str) -> Any:
        """The content of a settings file as the libraries may see it, or {} if it is absent."""
        if name == "modules.json":
            keys = ("idx", "name", "path", "type")
            return [{key: each.get(key) for key in keys} for each in self._load(name, list)]
        settings = self._load(name)
        if name.endswith(".index.json"):
            return settings
        if posixpath.basename(name).startswith("sentence_"):
            for key, value in settings.items():
                is_odd_call = key == "modality_config" and value not in _FORWARD_CALLS
                if is_odd_call or (value and key not in allow_lists.TRANSFORMER_KEYS):
                    raise refused(f"its {name} sets {shown(key)} to {shown(value)}")
        return _cleaned(settings, name)

    def _listed_modules(self) -> list[tuple[str, str]]:
        """The subfolder and the class of each module of sentence-transformers."""
        modules = []
        for each in self._load("modules.json", list):
            path, kind = (each.get("path"), each.get("type")) if type(each) is dict else ("", each)
            if not (isinstance(kind, str) and allow_lists.MODULE.fullmatch(kind)):
                raise refused(
                    f"its modules.json names the class {shown(kind)}, which is not allowed"
                )
            if path != "" and not (isinstance(path, str) and allow_lists.SUBFOLDER.fullmatch(path)):
                raise refused(f"its modules.json has the path {shown(path)}, which is no subfolder")
            modules.append((path, kind.rpartition(".")[2]))
        if any((kind == "Transformer") != (n == 0) for n, (_, kind) in enumerate(modules)):
            raise refused("its modules.json does not have exactly one Transformer, at the start")
        return modules

    def _require_one_of(self, place: str, what: str, *names: str) -> None:
        if not any(posixpath.join(place, name) in self._names for name in names):
            raise refused(f"it has no {what}", "save that into the model's folder too")

    def _require_weights(self, place: str) -> None:
        index = posixpath.join(place, "model.safetensors.index.json")
        shards = self._load(index).get("weight_map")
        if index in self._names and not isinstance(shards, dict):
            raise refused(f"its {index} lists no weights", "repair that file")
        for shard in sorted(set(map(str, (shards or {}).values()))) or ["model.safetensors"]:
            require_allowed_file(name := posixpath.join(place, shard))
            if name not in self.files or not name.endswith(".safetensors"):
                raise refused(
                    f"it has no weights in {name}, and a pickle such as pytorch_model.bin can run "
                    "code when it is loaded",
                    "if you trust the model, load it yourself, write it to a folder with "
                    "save_pretrained, and import that folder",
                )

    @property
    def config(self) -> Json:
        config: Json = self.settings(posixpath.join(self.root, "config.json"))
        return config

    def check(self, task: str | None = None) -> Kind:
        """Returns the model's kind. `task` overrides the task that the files suggest."""
        if posixpath.join(self.root, "adapter_config.json") in self._names:
            raise refused("it is an adapter", "merge it into its base model, and import that")
        self._require_one_of(self.root, "config.json", "config.json")
        for name in filter(is_settings, self.files):
            self.settings(name)
        kind = self._kind(task)
        self._require_weights(self.root)
        for path, module in self._modules:
            if module in ("Dense", "LayerNorm"):
                self._require_weights(path)
        if kind.reads_pictures:
            self._require_one_of(self.root, "preprocessor_config.json", "preprocessor_config.json")
        else:
            # Without a vocabulary, transformers would read every word as unknown.
            models = (posixpath.basename(name) for name in self.files if name.endswith(".model"))
            vocabularies = "tokenizer.json", "vocab.txt", "vocab.json", *models
            self._require_one_of(self.root, "tokenizer", *vocabularies)
        return kind

    def _kind(self, task: str | None) -> Kind:
        config = self.config
        family, listed = str(config.get("model_type")), config.get("architectures")
        architecture = str(listed[0]) if isinstance(listed, list) and listed else "Model"
        reads_pictures = family in allow_lists.PICTURE_MODELS
        is_encoder = reads_pictures or family in allow_lists.TEXT_ENCODERS
        if not (is_encoder or family in allow_lists.TEXT_GENERATORS):
            what = f"its type {shown(family)} is not allowed"
            raise refused(
                what if "model_type" in config else "it is not for transformers", _SUPPORTED
            )
        is_pooled = any(module == "Pooling" for _, module in self._modules)
        library_class = self.settings("config_sentence_transformers.json").get("model_type")
        if is_pooled and library_class not in (None, "SentenceTransformer"):
            raise refused(f"it is a {shown(library_class)} that has pooling settings", _SUPPORTED)
        classifies = architecture.endswith(_CLASSIFIERS) and not is_pooled
        if not (is_pooled or classifies or (is_encoder and architecture.endswith(_BACKBONES))):
            raise refused(f"it is a {architecture}, without pooling settings", _SUPPORTED)
        if reads_pictures and (self._modules or task == "cross-encoder"):
            raise refused("it takes pictures, but is set up for texts", _SUPPORTED)
        if task == "embedding" or not (task or classifies):
            if not (is_pooled or is_encoder) or (self._modules and not is_pooled):
                raise refused("it has no pooling settings, which an embedder needs", _SUPPORTED)
            return Kind("embedding", reads_pictures, [])
        if not classifies:
            raise refused(f"it is a {architecture}, which has no classes", 'leave "task" out')
        classes, problem = _classes(config), config.get("problem_type")
        if problem == "regression" and classes:
            raise refused("it predicts several numbers", _SUPPORTED)
        takes_pairs = not reads_pictures and (
            not classes
            or any("entail" in name.lower() for name in classes)
            or bool(
                config.keys() & {"sbert_ce_default_activation_function", "sentence_transformers"}
            )
            or bool(self._modules)
        )
        task = task or ("cross-encoder" if takes_pairs else "classification")
        is_multi_label = bool(classes) and problem == "multi_label_classification"
        return Kind(task, reads_pictures, classes, is_multi_label)


def _classes(config: Json) -> list[str]:
    names = config.get("id2label") or {}
    count = len(names) if names and isinstance(names, dict) else config.get("num_labels", 2)
    if not isinstance(names, dict) or type(count) is not int or not 0 < count <= limits.CLASSES:
        raise refused(f"it does not have from 1 to {limits.CLASSES} classes")
    classes: dict[str, None] = {}
    for number in range(count):
        name = str(names.get(str(number), f"LABEL_{number}"))
        # ImageNet has two classes called "crane".
        classes[f"{name} ({number})" if name in classes else name] = None
    return list(classes) if count > 1 else []
