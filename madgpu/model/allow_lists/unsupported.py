"""The Keras classes that madgpu does not accept, each with the reason and an alternative."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from madgpu.common.errors import suggestion
from madgpu.model.allow_lists.signatures import find_name


def _each(remedies: Mapping[str, str]) -> dict[str, str]:
    return {name: remedy for names, remedy in remedies.items() for name in names.split()}


LAYERS = _each(
    {
        "Lambda TFSMLayer TorchModuleWrapper JaxLayer FlaxLayer Layer Wrapper": (
            "it can run code or read files; use Keras's built-in layers, or those of a package "
            "that a DBA has allowed"
        ),
        "TextVectorization": (
            'madgpu tokenizes text itself; give the column the kind "text" in the option "encode", '
            "and start with an Embedding"
        ),
        "StringLookup IntegerLookup": (
            "it holds a vocabulary; use a text column, which is one-hot encoded, or look ids up in "
            "a view and start with an Embedding"
        ),
        "Hashing HashedCrossing": (
            "it needs TensorFlow's hashes; compute the bucket in a view, with hashtext()"
        ),
        "Discretization": "its bins are not weights; compute them in a view, with width_bucket()",
        "MelSpectrogram STFTSpectrogram": "it is untested here; store the spectrogram as an array",
        "SpectralNormalization": "it is untested here; use kernel_constraint=MaxNorm()",
        "TernaryDense": "it is quantized; use Dense",
        "ReversibleEmbedding": "it is untested here; use an Embedding and a Dense layer",
        "AdaptiveAveragePooling1D AdaptiveAveragePooling2D AdaptiveAveragePooling3D"
        " AdaptiveMaxPooling1D AdaptiveMaxPooling2D AdaptiveMaxPooling3D": (
            "it is untested here; use pooling of a fixed size, or global pooling"
        ),
        "LocallyConnected1D LocallyConnected2D": "Keras 3 has dropped it; use a convolution",
        "ThresholdedReLU": "Keras 3 has dropped it; use ReLU(threshold=...)",
        "AugMix AutoContrast ContrastLimitedAdaptiveHistogramEqualization CutMix Equalization"
        " MaxNumBoundingBoxes MixUp Mosaic RandAugment RandomColorDegeneration RandomColorJitter"
        " RandomElasticTransform RandomErasing RandomGaussianBlur RandomGrayscale RandomHue"
        " RandomInvert RandomPerspective RandomPosterization RandomSaturation RandomSharpness"
        " RandomShear Solarization": (
            "it is untested here; the random crop, flip, rotation, translation, zoom, brightness "
            "and contrast layers are accepted"
        ),
    }
)
COMPILED = {
    "loss": _each(
        {
            "Dice Tversky Circle CTC": (
                "it is not a mean over single rows, so shards have no exact value for it; use a "
                "cross-entropy or a focal loss"
            ),
            "SparseCategoricalFocalCrossentropy": (
                "it is untested here; use CategoricalFocalCrossentropy, which takes the same labels"
            ),
            "CategoricalGeneralizedCrossEntropy": "it is untested here; use label_smoothing",
        }
    ),
    "metric": _each(
        {
            "IoU BinaryIoU MeanIoU OneHotIoU OneHotMeanIoU": (
                "madgpu does not compute it; use f1, which ranks a class's overlap alike"
            ),
            "PearsonCorrelation ConcordanceCorrelation": (
                "madgpu does not compute it; use r2, or corr() on predict's output"
            ),
            "Mean Sum MeanMetricWrapper Metric": (
                "it stands for code of your own; compute it in SQL from predict's output, or have "
                "a DBA allow a package that registers it"
            ),
        }
    ),
    "optimizer": _each(
        {
            "Muon ScheduleFreeAdamW": "it is untested here; use AdamW",
            "LossScaleOptimizer MultiOptimizer OptimizerMap": "it only wraps others; name one",
        }
    ),
}


def remedy(name: str, known: Mapping[str, str], accepted: Iterable[str]) -> str:
    """Returns the end of the error message that refuses `name`."""
    found = find_name(name, known, {})
    if found:
        return f" because {known[found]}"
    return suggestion(name, accepted) or "; docs/keras.md lists what is accepted"
