"""Every accepted metric, from predict's output, by scikit-learn or by its definition."""

import numpy as np
from sklearn import metrics as sk

from madgpu.model.compile.call_syntax import parse_value

EPSILON = 1e-7


def _at(best, bounded, bound):
    return max(best[bounded >= bound - 1e-12], default=0)


def of_classes(actual, predicted, probabilities, positive, one_unit):
    """By the text of each metric. `positive` is a position, or None to pool all classes."""
    count = probabilities.shape[1]
    every, one_hot = list(range(count)), np.eye(count)[actual]
    if positive is None:
        truth, score = one_hot.ravel() > 0, probabilities.ravel()
        called = score > 0.5
    else:
        truth, score, called = actual == positive, probabilities[:, positive], predicted == positive
    precision, recall, _ = sk.precision_recall_curve(truth, score)
    false_rate, true_rate, _ = sk.roc_curve(truth, score, drop_intermediate=False)
    negatives, false_alarms, misses, hits = sk.confusion_matrix(truth, called).ravel()
    units, found = (each[:, -1:] if one_unit else each for each in (one_hot, probabilities))
    normalized = probabilities / probabilities.sum(axis=1, keepdims=True)
    entropy = -np.log(normalized[one_hot > 0].clip(EPSILON, 1 - EPSILON)).mean()
    ranks = (probabilities > probabilities[one_hot > 0][:, None]).sum(axis=1)
    nan = {"zero_division": np.nan}
    return {
        **dict.fromkeys(
            ["accuracy", "CategoricalAccuracy", "SparseCategoricalAccuracy"],
            sk.accuracy_score(actual, predicted),
        ),
        "BinaryAccuracy": np.mean(actual == predicted if count == 2 else (found > 0.5) == units),
        "BinaryAccuracy(threshold=0.3)": np.mean((found > 0.3) == units),
        "TopKCategoricalAccuracy(k=2)": np.mean(ranks < 2),
        "SparseTopKCategoricalAccuracy(k=1)": np.mean(ranks < 1),
        "AUC": sk.roc_auc_score(truth, score),
        "AUC(curve='PR')": sk.average_precision_score(truth, score),
        "Precision": sk.precision_score(truth, called, **nan),
        "Precision(thresholds=0.3)": sk.precision_score(truth, score > 0.3, **nan),
        "Recall": sk.recall_score(truth, called),
        "Recall(class_id=0, thresholds=0.4)": sk.recall_score(
            actual == 0, probabilities[:, 0] > 0.4
        ),
        "TruePositives": hits,
        "TrueNegatives": negatives,
        "FalsePositives": false_alarms,
        "FalseNegatives": misses,
        "PrecisionAtRecall(0.6)": _at(precision, recall, 0.6),
        "RecallAtPrecision(0.6)": _at(recall, precision, 0.6),
        "SensitivityAtSpecificity(0.7)": _at(true_rate, 1 - false_rate, 0.7),
        "SpecificityAtSensitivity(0.7)": _at(1 - false_rate, true_rate, 0.7),
        "F1Score(average='macro')": sk.f1_score(actual, predicted, average="macro"),
        "F1Score(average='micro')": sk.f1_score(actual, predicted, average="micro"),
        "FBetaScore(beta=2, average='weighted')": sk.fbeta_score(
            actual, predicted, beta=2, average="weighted", labels=every, zero_division=0
        ),
        "BinaryCrossentropy": sk.log_loss(units.ravel(), found.ravel().clip(EPSILON, 1 - EPSILON)),
        **dict.fromkeys(["CategoricalCrossentropy", "SparseCategoricalCrossentropy"], entropy),
        "KLDivergence": -np.log(probabilities[one_hot > 0].clip(EPSILON)).mean(),
        "MeanSquaredError": sk.mean_squared_error(units, found),
    }


def of_margins(actual, scores):
    """`scores` are the output itself, with a column for each class."""
    one_hot = np.eye(scores.shape[1])[actual]
    margins = np.maximum(1 - (2 * one_hot - 1) * scores, 0)
    best_other = (scores * (1 - one_hot)).max(axis=1)
    return {
        "Hinge": margins.mean(),
        "SquaredHinge": (margins**2).mean(),
        "CategoricalHinge": np.maximum(best_other - scores[one_hot > 0] + 1, 0).mean(),
    }


def of_values(actual, predicted):
    """Both have a column for each element of the label."""
    error, rows = predicted - actual, len(actual)
    r2 = sk.r2_score(actual - actual[0], predicted - actual[0])
    lengths = np.linalg.norm(actual, axis=1) * np.linalg.norm(predicted, axis=1)
    with np.errstate(invalid="ignore"):
        poisson = np.mean(predicted - actual * np.log(predicted + EPSILON))
    return {
        "MeanSquaredError": sk.mean_squared_error(actual, predicted),
        "RootMeanSquaredError": sk.mean_squared_error(actual, predicted) ** 0.5,
        "MeanAbsoluteError": sk.mean_absolute_error(actual, predicted),
        "MeanAbsolutePercentageError": 100 * np.abs(error / actual).mean(),
        "MeanSquaredLogarithmicError": sk.mean_squared_log_error(actual, predicted.clip(0)),
        "LogCoshError": np.mean(np.logaddexp(error, -error) - np.log(2)),
        "Poisson": poisson,
        "CosineSimilarity": np.mean((actual * predicted).sum(axis=1) / lengths.clip(1e-300)),
        "R2Score": r2,
        "R2Score(num_regressors=3)": 1 - (1 - r2) * (rows - 1) / (rows - 4),
    }


def named(texts):
    """As compile parameters, where each has its position for a name."""
    calls = (text[:-1] + ", " if "(" in text else text + "(" for text in texts)
    return "metrics=[" + ", ".join(f"{call}name='m{i}')" for i, call in enumerate(calls)) + "]"


def class_name(text):
    return parse_value(text).name if "(" in text else text


_ONE = np.array([0, 1, 0, 1, 1])
_TWO = np.eye(2)[_ONE] * 0.6 + 0.2
CLASS_METRICS = list(of_classes(_ONE, _ONE, _TWO, 1, False))
MARGIN_METRICS = list(of_margins(_ONE, _TWO))
VALUE_METRICS = list(of_values(_TWO, _TWO))
