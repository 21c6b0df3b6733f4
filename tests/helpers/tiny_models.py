"""Tiny Hugging Face models with random weights, and what their own libraries make of inputs."""

import functools
import io
import string

import numpy as np
import pytest
from PIL import Image

WORDS = [
    *("good", "bad", "tea", "coffee", "dog", "food", "bitter", "sweet", "strong", "price"),
    *("query", "passage", "the", "is", "and"),
]
VOCABULARY = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *string.punctuation),
    *(prefix + c for prefix in ("", "##") for c in string.ascii_lowercase + string.digits),
]
MOST_TOKENS = 48
# Wide initial weights make the answers depend strongly on the input.
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "initializer_range": 0.4,
}


def libraries():
    reason = 'needs pip install ".[pretrained]"'
    names = "torch", "transformers", "sentence_transformers"
    return [pytest.importorskip(name, reason=reason) for name in names]


def _labels(classes):
    return {"id2label": dict(enumerate(classes)), "label2id": {c: n for n, c in enumerate(classes)}}


def text_model(folder, head="Model", classes=("no", "yes"), seed=0, **settings):
    torch, transformers, _ = libraries()
    torch.manual_seed(seed)
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY),
        max_position_embeddings=MOST_TOKENS,
        **{**SIZES, **_labels(classes), **settings},
    )
    getattr(transformers, f"Bert{head}")(config).save_pretrained(folder)
    vocabulary = {token: n for n, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return folder


def embedder(folder, seed=0, prompts=None):
    """It has every kind of module that has weights or settings, and gives 8 numbers."""
    *_, library = libraries()
    modules = library.sentence_transformer.modules
    network = modules.Transformer(str(text_model(folder.with_suffix(".bert"), seed=seed)))
    chain = [network, modules.Pooling(16, "mean"), modules.Dense(16, 8), modules.Normalize()]
    library.SentenceTransformer(modules=chain, prompts=prompts, device="cpu").save(
        str(folder), create_model_card=False
    )
    return folder


def picture_model(folder, head="Model", classes=("cat", "dog", "cat")):
    torch, transformers, _ = libraries()
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, **SIZES, **_labels(classes))
    getattr(transformers, f"ViT{head}")(config).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder


@functools.lru_cache(1)
def _encoder(place):
    return libraries()[2].SentenceTransformer(str(place), device="cpu")


def vectors(place, texts, prefix=""):
    return _encoder(place).encode([prefix + text for text in texts], prompt="")


def pair_scores(place, pairs, **settings):
    return libraries()[2].CrossEncoder(str(place), device="cpu").predict(pairs, **settings)


def text_probabilities(place, texts, most_tokens=MOST_TOKENS):
    classify = libraries()[1].pipeline("text-classification", str(place), device="cpu")
    found = classify(texts, top_k=None, truncation=True, max_length=most_tokens)
    order = classify.model.config.label2id
    return [[e["score"] for e in sorted(row, key=lambda e: order[e["label"]])] for row in found]


def picture_outputs(place, files, kind="AutoModel"):
    torch, transformers, _ = libraries()
    images = [transformers.image_utils.load_image(Image.open(io.BytesIO(f))) for f in files]
    pixels = transformers.AutoImageProcessor.from_pretrained(place)(images, return_tensors="pt")
    with torch.no_grad():
        return getattr(transformers, kind).from_pretrained(place)(**pixels)


def cosines(found, expected):
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    lengths = np.linalg.norm(found, axis=-1) * np.linalg.norm(expected, axis=-1)
    return (found * expected).sum(axis=-1) / lengths
