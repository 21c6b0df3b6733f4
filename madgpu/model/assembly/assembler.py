"""Makes a model whose parts fit each other, from columns, a network and compile parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from madgpu.common.errors import MadgpuError, suggestion
from madgpu.common.sql_names import some_of
from madgpu.model.allow_lists import packages
from madgpu.model.architecture import ends
from madgpu.model.architecture.branches import PictureBranch, SequenceBranch, TextBranch
from madgpu.model.architecture.ensemble import Ensemble
from madgpu.model.architecture.frozen import with_frozen
from madgpu.model.architecture.heads import OutputHead
from madgpu.model.architecture.last_layers import with_new_last_layers
from madgpu.model.architecture.perceptron import default_architecture
from madgpu.model.architecture.wiring import Branch, Head, Lookup, Trend
from madgpu.model.assembly import pairing
from madgpu.model.compile import metric_rules
from madgpu.model.compile.outputs import by_position, metrics_for
from madgpu.model.compile.params import expects_logits, loss_family
from madgpu.model.description import Json, Model
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import as_classes, categories_among
from madgpu.model.encoders.numbers import FAR_FROM_ZERO, Summary, as_quantity
from madgpu.model.encoding import Encoding
from madgpu.model.training.row_statistics import uncentred

# This is a placeholder for a label's statistics until its rows are loaded.
_UNMEASURED = Summary([1.0], [1.0], 0, 1, [])
# The class for each value of `BranchSpec.layers`.
_BRANCHES: dict[str, Callable[..., Branch]] = {
    "lookup": Lookup,
    "picture": PictureBranch,
    "text": TextBranch,
    "sequence": SequenceBranch,
    "trend": Trend,
}


def output_names(architecture: Json | None, labels: Sequence[str]) -> list[list[str]]:
    """Returns, for each output, all the names by which compile parameters can refer to it."""
    pairing.heads_of(architecture, len(labels))
    own = ends.outputs(architecture) if architecture else []
    own = own if len(own) == len(labels) else [[]] * len(labels)
    return [[*names, label] for names, label in zip(own, labels)]


def label_order(architecture: Json | None, labels: Sequence[str]) -> list[int]:
    """Returns, for each output, the position of its label."""
    return ends.match([names[:-1] for names in output_names(architecture, labels)], labels)


def choose_positive(encoding: Encoding, positive: str) -> None:
    labels = categories_among(encoding.labels)
    having = [label for label in labels if positive in label.values]
    if not having:
        classes = [value for label in labels for value in label.values if value is not None]
        raise MadgpuError(
            f'"positive" is {positive!r}, which is not one of the label\'s classes'
            + (suggestion(positive, classes) if classes else "; it has none, so leave it out")
        )
    for label in having:
        label.positive = positive


def explain_metrics(model: Model) -> list[str]:
    heads = pairing.heads_of(model.architecture, len(model.encoding.labels))
    texts: list[str] = []
    for index, (label, head) in enumerate(zip(model.encoding.labels, heads)):
        if classes := as_classes(label):
            metrics = metrics_for(model.compile, index)
            texts += metric_rules.explain(metrics, classes, head.units == 1)
    return texts


def explain_ends(architecture: Json, features: Sequence[str], labels: Sequence[str]) -> list[str]:
    inputs = ends.explain("inputs", ends.inputs(architecture), features)
    return [*filter(None, [inputs, ends.explain("outputs", ends.outputs(architecture), labels)])]


def branches_for(encoding: Encoding) -> list[Branch]:
    branches: list[Branch] = []
    position = 0
    for each in encoding.features:
        for spec in each.branches():
            branches.append(_BRANCHES[spec.layers](position + spec.offset, *spec.arguments))
        position += each.encoded_size
    return branches


@dataclass
class Assembler:
    """Makes the model of a training job, or the model of each trial of a search."""

    encoding: Encoding
    # For each label, whether its task is regression.
    regressions: list[bool]
    notify: Callable[[str], None]
    # The model that a warm start continues. Its network and its scaling are already settled.
    previous: Model | None = None
    # Whether labels are scaled for the user's own network too, and not only for madgpu's.
    scales_labels: bool = False
    # The statistics of the numeric labels by name, once the rows are loaded.
    summaries: Mapping[str, Summary] = field(default_factory=dict)
    # This is False while the size of some feature depends on rows that are not loaded yet.
    sized: bool = True
    # autofit sets these two: its network and, by label, each class's share of the training rows.
    ensemble: Ensemble | None = None
    shares: Mapping[str, list[float]] = field(default_factory=dict)
    # A model whose network is given new last layers, and is used in place of madgpu's own network.
    base: Model | None = None
    # The value of the option "freeze".
    freeze: list[str] | None = None

    def model(self, architecture: Json | None, compiled: Json, hidden_units: list[int]) -> Model:
        names = [label.name for label in self.encoding.labels]
        if not self.previous and label_order(architecture, names) != list(range(len(names))):
            wanted = ", ".join(names[index] for index in label_order(architecture, names))
            raise MadgpuError(
                f"an architecture's outputs are named {wanted}; list label's columns in that order"
            )
        compiled = by_position(compiled, output_names(architecture, names))
        heads = pairing.heads_of(architecture, len(names))
        labels = self.encoding.labels
        losses = compiled["loss"] or list(
            map(pairing.default_loss, labels, self.regressions, heads)
        )
        compiled["loss"] = losses = list(
            map(pairing.fitted_loss, losses, labels, self.regressions, heads)
        )
        for index, (label, loss) in enumerate(zip(labels, losses)):
            _check_task(label, loss)
            for metric in metrics_for(compiled, index):
                metric_rules.check_metric(metric, label, loss)
        if not self.previous and (self.scales_labels or not architecture):
            if not architecture:
                architecture = self._own_network(losses, hidden_units)
                heads = pairing.heads_of(architecture, len(names))
            labels = list(map(self._scaled, labels, heads, losses))
        assert architecture
        if self.freeze is not None:
            architecture = with_frozen(architecture, self.freeze)
        for label, head, loss in zip(labels, heads, losses):
            self._check(label, head, loss)
        encoding = replace(self.encoding, labels=labels)
        if self.sized:
            encoding = self._fitting(encoding, architecture)
        model = self.previous or Model(encoding, architecture, compiled)
        model = replace(model, encoding=encoding, architecture=architecture, compile=compiled)
        packages.require(model.architecture, model.compile)
        for text in explain_metrics(model):
            self.notify(text)
        return model

    def _own_network(self, losses: list[Json], hidden_units: list[int]) -> Json:
        heads = list(map(self._default_head, self.encoding.labels, losses))
        if self.base:
            return with_new_last_layers(self.base.architecture, heads, self.base.encoding.labels)
        inputs, branches = self.encoding.input_size, branches_for(self.encoding)
        if self.sized and not inputs:
            raise MadgpuError(
                "no value of any feature is frequent enough to learn from; give more rows, or "
                "other features"
            )
        if self.ensemble:
            return self.ensemble.architecture(inputs, heads, branches)
        return default_architecture(max(1, inputs), hidden_units, heads, branches)

    def _fitting(self, encoding: Encoding, architecture: Json) -> Encoding:
        """Returns an encoding that fits the network's inputs, or raises an error.

        The user's own network may have no inputs for the flags that mark missing values. The flags
        are then left out.
        """
        flagged = [each.name for each in encoding.features if each.flag]
        plain = replace(encoding, features=[replace(f, flag=False) for f in encoding.features])
        if (
            flagged
            and not self.previous
            and not _fits(encoding, architecture)
            and _fits(plain, architecture)
        ):
            self.notify(
                "the architecture has no inputs for flags, so a missing value of "
                f"{some_of(flagged)} is filled in without a flag; add one input for each such "
                "column"
            )
            return plain
        encoding.shapes_for(architecture)
        return encoding

    def _check(self, label: Encoder, head: OutputHead, loss: Json) -> None:
        pairing.check_head(label, head, loss)
        quantity = as_quantity(label)
        centred = quantity and quantity.mean is not None
        if centred and not self.previous and head.activation != "linear":
            raise MadgpuError(
                f'the model in initial_weights has learnt label "{label.name}" scaled, which takes '
                "a linear Dense layer at the end; remove the last activation"
            )
        for text in pairing.head_notices(label, head, loss):
            self.notify(text)
        if summary := self.summaries.get(label.name):
            if summary.needs_centring and not label.scaling:
                self.notify(uncentred(label.name))
            for text in pairing.check_values(label, head, loss, summary):
                self.notify(text)

    def _default_head(self, label: Encoder, loss: Json) -> Head:
        family, units = loss_family(loss), label.encoded_size
        if label.is_from_0_to_1:
            return Head(units, "linear" if expects_logits(loss) else "sigmoid")
        if family == "regression":
            summary = self.summaries.get(label.name, _UNMEASURED)
            if loss["class_name"] not in pairing.POSITIVE_LOSSES or summary.is_far_above_zero:
                return Head(units, "linear")
            # The bias is the inverse of softplus, so that the output starts at the label's mean.
            starts = (max(m / d, 1e-3) for m, d in zip(summary.mean, deviations(summary)))
            return Head(units, "softplus", [math.log(math.expm1(min(s, 50))) for s in starts])
        if family == "binary" and label.has_classes and units == 2:
            units = 1
        if expects_logits(loss) or loss["class_name"] == "CategoricalHinge":
            return Head(units, "linear")
        # With this bias, the network starts by predicting each class's share of the rows.
        logits = [math.log(max(share, 1e-9)) for share in self.shares.get(label.name, ())]
        bias = [logits[1] - logits[0]] if logits and units == 1 else logits
        return Head(units, "sigmoid" if family == "binary" else "softmax", bias)

    def _scaled(self, label: Encoder, head: OutputHead, loss: Json) -> Encoder:
        """Returns the label with its scaling set, if the loss and the activation allow that.

        The network then learns equally well from a label of any magnitude and offset.
        """
        one_axis = head.units == label.size and label.scaling is None
        quantity = as_quantity(label)
        if not (quantity and loss_family(loss) == "regression" and one_axis):
            return label
        summary = self.summaries.get(label.name, _UNMEASURED)
        if loss["class_name"] == "CosineSimilarity":
            return label
        if head.activation == "linear":
            return replace(quantity, mean=summary.mean, divisor=deviations(summary))
        if pairing.RANGES.get(head.activation or "") != (0, math.inf):
            return label
        sizes = map(max, deviations(summary), (abs(m) / FAR_FROM_ZERO for m in summary.mean))
        return replace(quantity, divisor=list(sizes))


def _fits(encoding: Encoding, architecture: Json) -> bool:
    try:
        encoding.shapes_for(architecture)
    except MadgpuError:
        return False
    return True


def deviations(summary: Summary) -> list[float]:
    """Returns the standard deviations by which a label is scaled.

    A constant label gets a small one in place of 0, so that predictions stay close to the constant.
    """
    return [d or 1e-6 * (abs(m) or 1) for m, d in zip(summary.mean, summary.deviation)]


def _check_task(label: Encoder, loss: Json) -> None:
    if not label.shape and (loss_family(loss) == "regression") == label.has_classes:
        raise MadgpuError(
            f'the loss {loss["class_name"]} would change label "{label.name}" between regression '
            "and classification; that takes a new model, with that loss in compile_params"
        )
