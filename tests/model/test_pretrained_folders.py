"""What madgpu makes of a model's files, before any library sees them."""

import json

import pytest

from madgpu.client import pretrained
from madgpu.common.errors import MadgpuError
from madgpu.model.pretrained.folder import Folder
from madgpu.model.pretrained.prompts import prefix_for, prompts_of

CLASSIFIER = {"architectures": ["BertForSequenceClassification"]}
TRANSFORMER = {"path": "", "type": "sentence_transformers.models.Transformer"}
POOLING = {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}
DENSE = {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}


def folder(config=(), **files):
    """A file's keyword is its name without ".json". None leaves the file out."""
    content = {"config": {"model_type": "bert", **dict(config)}, "tokenizer": {}, **files}
    named = {name if "." in name else f"{name}.json": value for name, value in content.items()}
    named = {n: v for n, v in {"model.safetensors": "", **named}.items() if v is not None}
    return Folder(named, lambda name: json.dumps(named[name]).encode())


@pytest.mark.parametrize(
    ("config", "task", "classes"),
    [
        ({"architectures": ["BertForMaskedLM"]}, "embedding", []),
        (CLASSIFIER, "classification", ["LABEL_0", "LABEL_1"]),
        ({**CLASSIFIER, "id2label": {"1": "b", "0": "a"}}, "classification", ["a", "b"]),
        ({**CLASSIFIER, "id2label": {"0": "score"}}, "cross-encoder", []),
        ({**CLASSIFIER, "id2label": {"0": "x", "1": "Entails"}}, "cross-encoder", ["x", "Entails"]),
    ],
)
def test_the_task_follows_from_the_files(config, task, classes):
    kind = folder(config).check()
    assert (kind.task, kind.classes) == (task, classes)


@pytest.mark.parametrize(
    ("config", "files", "cause"),
    [
        ({}, {"model.safetensors": None, "pytorch_model.bin": ""}, "a pickle"),
        ({}, {"modules": [TRANSFORMER, POOLING, DENSE]}, "no weights in 2_Dense"),
        ({}, {"tokenizer": None}, "no tokenizer"),
        ({}, {"adapter_config": {}}, "an adapter"),
        ({"auto_map": {"AutoModel": "a.B"}}, {}, "own code"),
        ({}, {"tokenizer_config": {"auto_map": {"AutoTokenizer": ["a.B"]}}}, "own code"),
        ({}, {"tokenizer_config": {"tokenizer_class": "RagTokenizer"}}, "not allowed"),
        ({"sentence_transformers": {"activation_fn": "torch.save"}}, {}, "not allowed"),
        ({}, {"modules": [TRANSFORMER, {"path": "", "type": "own.Pooling"}]}, "not allowed"),
        ({}, {"modules": [TRANSFORMER, {**POOLING, "path": "../other"}]}, "no subfolder"),
        ({}, {"modules": [{**TRANSFORMER, "path": "/models"}]}, "no subfolder"),
        (
            {},
            {
                "modules": [TRANSFORMER, POOLING],
                "config_sentence_transformers": {"model_type": "X"},
            },
            "that has pooling settings",
        ),
        ({}, {"modules": [TRANSFORMER]}, "no pooling settings"),
        ({}, {"sentence_bert_config": {"tokenizer_name_or_path": "/other"}}, "tokenizer_name"),
        ({}, {"model.safetensors.index.json": {"weight_map": {"w": "../w.safetensors"}}}, "inside"),
        ({}, {"model.safetensors.index.json": {"weight_map": {"w": "config.json"}}}, "no weights"),
        ({"quantization_config": {"bits": 4}}, {}, "quantized"),
        ({"architectures": ["BertForTokenClassification"]}, {}, "madgpu runs text embedders"),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, {}, "GPT2LMHeadModel"),
        ({"model_type": "whisper"}, {}, 'its type "whisper"'),
        ({}, {"tokenizer_config": []}, "wrong form"),
    ],
)
def test_an_unsafe_or_unsupported_model_is_refused(config, files, cause):
    with pytest.raises(MadgpuError, match=cause):
        folder(config, **files).check()


def test_the_libraries_see_no_path_no_kernel_and_no_other_file():
    config = {"_attn_implementation": "someone/kernels", "transformers_weights": "other.bin"}
    others = {"model.py": "", "onnx/config.json": {}, "pytorch_model.bin": ""}
    found = folder(config, tokenizer_config={"vocab_file": "/other", "unk_token": "?"}, **others)
    assert found.files == [
        *("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    ]
    assert found.config == {"model_type": "bert"}
    assert found.settings("tokenizer_config.json") == {"unk_token": "?"}


def test_a_link_that_leaves_the_folder_is_refused(tmp_path):
    (model := tmp_path / "model").mkdir()
    (tmp_path / "private").write_text("{}")
    (model / "config.json").symlink_to(tmp_path / "private")
    with pytest.raises(MadgpuError, match="leaves its folder"):
        pretrained.import_pretrained(None, "m", model, {})
    with pytest.raises(MadgpuError, match="neither a model's folder nor a name"):
        pretrained.import_pretrained(None, "m", tmp_path / "absent", {})


@pytest.mark.parametrize(
    ("settings", "name", "card", "query", "document"),
    [
        ({}, "e5-small-v2", "", "query: ", "passage: "),
        (
            {"prompts": {"query": "", "document": ""}},
            "multilingual-e5-large",
            "",
            "query: ",
            "passage: ",
        ),
        ({}, "copy", 'Start with "query: " or "passage: "', "query: ", "passage: "),
        ({}, "multilingual-e5-large-instruct", "", "", ""),
        ({}, "apple5-base", "", "", ""),
        ({"prompts": {"query": "Q ", "document": "", "corpus": "C "}}, "e5-base", "", "Q ", "C "),
        ({"prompts": {"all": "A "}, "default_prompt_name": "all"}, "m", "", "A ", "A "),
    ],
)
def test_prompts_come_from_the_settings_or_the_family(settings, name, card, query, document):
    prompts = prompts_of(settings, name, card)
    assert (prefix_for(prompts, "query"), prefix_for(prompts, "document")) == (query, document)
