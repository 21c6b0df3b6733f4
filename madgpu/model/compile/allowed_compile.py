"""The optimizers, schedules, losses and metrics that compile parameters may name."""

from __future__ import annotations

from madgpu.model.allow_lists.signatures import signature

_EVERY_OPTIMIZER = (
    "learning_rate decay weight_decay clipnorm clipvalue global_clipnorm"
    " gradient_accumulation_steps"
)
OPTIMIZERS = {
    name: signature(f"{_EVERY_OPTIMIZER} {arguments}")
    for name, arguments in {
        "SGD": "momentum nesterov",
        "RMSprop": "rho momentum epsilon centered",
        "Adam": "beta_1 beta_2 epsilon amsgrad",
        "AdamW": "beta_1 beta_2 epsilon amsgrad",
        "Adamax": "beta_1 beta_2 epsilon",
        "Nadam": "beta_1 beta_2 epsilon",
        "Lamb": "beta_1 beta_2 epsilon",
        "Lion": "beta_1 beta_2",
        "Adadelta": "rho epsilon",
        "Adagrad": "initial_accumulator_value epsilon",
        "Adafactor": "beta_2_decay epsilon_1 epsilon_2 clip_threshold relative_step",
        "Ftrl": "learning_rate_power initial_accumulator_value l1_regularization_strength"
        " l2_regularization_strength l2_shrinkage_regularization_strength beta",
    }.items()
}

SCHEDULES = {
    name: signature(arguments)
    for name, arguments in {
        "ExponentialDecay": "initial_learning_rate! decay_steps! decay_rate! staircase",
        "InverseTimeDecay": "initial_learning_rate! decay_steps! decay_rate! staircase",
        "PolynomialDecay": "initial_learning_rate! decay_steps! end_learning_rate power cycle",
        "CosineDecay": "initial_learning_rate! decay_steps! alpha warmup_target warmup_steps",
        "CosineDecayRestarts": "initial_learning_rate! first_decay_steps! t_mul m_mul alpha",
        "PiecewiseConstantDecay": "boundaries! values!",
    }.items()
}

# The losses are grouped by how the labels must be encoded. Each is a mean over rows. Losses that
# compare the rows of a batch (Dice, Circle) or need aligned sequences (CTC) are left out, because
# they have no exact value over shards.
LOSS_FAMILIES = {
    "sparse": {"SparseCategoricalCrossentropy": "from_logits"},
    "categorical": {
        "CategoricalCrossentropy": "from_logits label_smoothing",
        "CategoricalFocalCrossentropy": "alpha gamma from_logits label_smoothing",
        "CategoricalHinge": "",
        "KLDivergence": "",
    },
    "binary": {
        "BinaryCrossentropy": "from_logits label_smoothing",
        "BinaryFocalCrossentropy": "apply_class_balancing alpha gamma from_logits label_smoothing",
        "Hinge": "",
        "SquaredHinge": "",
    },
    "regression": {
        "MeanSquaredError": "",
        "MeanAbsoluteError": "",
        "MeanAbsolutePercentageError": "",
        "MeanSquaredLogarithmicError": "",
        "Huber": "delta",
        "LogCosh": "",
        "Poisson": "",
        "CosineSimilarity": "",
    },
}
LOSSES = {
    name: signature(arguments)
    for family in LOSS_FAMILIES.values()
    for name, arguments in family.items()
}

# The state of each of these metrics consists of sums and counts, so adding up the shards' states
# gives the exact value.
METRICS = {
    name: signature(f"{arguments} name")
    for names, arguments in {
        "accuracy CategoricalAccuracy SparseCategoricalAccuracy": "",
        "BinaryAccuracy": "threshold",
        "TopKCategoricalAccuracy SparseTopKCategoricalAccuracy": "k",
        "AUC": "num_thresholds curve summation_method from_logits",
        "Precision Recall": "thresholds top_k class_id",
        "TruePositives TrueNegatives FalsePositives FalseNegatives": "thresholds",
        "PrecisionAtRecall": "recall! num_thresholds class_id",
        "RecallAtPrecision": "precision! num_thresholds class_id",
        "SensitivityAtSpecificity": "specificity! num_thresholds class_id",
        "SpecificityAtSensitivity": "sensitivity! num_thresholds class_id",
        "F1Score": "average threshold",
        "FBetaScore": "average beta threshold",
        "BinaryCrossentropy CategoricalCrossentropy": "from_logits label_smoothing",
        "SparseCategoricalCrossentropy": "from_logits",
        "Hinge SquaredHinge CategoricalHinge KLDivergence Poisson CosineSimilarity": "",
        "MeanSquaredError RootMeanSquaredError MeanAbsoluteError LogCoshError": "",
        "MeanAbsolutePercentageError MeanSquaredLogarithmicError": "",
        "R2Score": "class_aggregation num_regressors",
    }.items()
    for name in names.split()
}

_SHARED_ALIASES = {
    "mse": "MeanSquaredError",
    "mae": "MeanAbsoluteError",
    "mape": "MeanAbsolutePercentageError",
    "msle": "MeanSquaredLogarithmicError",
    "bce": "BinaryCrossentropy",
    "kld": "KLDivergence",
    "kullback_leibler_divergence": "KLDivergence",
    "cosine": "CosineSimilarity",
    "cosine_proximity": "CosineSimilarity",
}
LOSS_ALIASES = {**_SHARED_ALIASES, "huber_loss": "Huber"}
METRIC_ALIASES = {
    **_SHARED_ALIASES,
    "acc": "accuracy",
    "rmse": "RootMeanSquaredError",
    "logcosh": "LogCoshError",
    "f1": "F1Score",
    "r2": "R2Score",
}

# Keras writes these into every saved config. They do not change the result.
IGNORED_ARGUMENTS = signature(
    "name dtype fn jit_compile is_legacy_optimizer ema_momentum ema_overwrite_frequency"
    " loss_scale_factor"
).accepted
# Unless a class's signature lists it, each of these arguments is accepted only with one of these
# values, and is then dropped.
DEFAULT_ONLY = {
    "reduction": ("sum_over_batch_size", "auto", "mean"),
    "axis": (-1,),
    "use_ema": (False,),
    "multi_label": (False,),
    "from_sorted_ids": (False,),
    "schedule_decay": (0.004,),
    "label_smoothing": (0,),
}

FLAGS = signature(
    "nesterov centered amsgrad relative_step staircase cycle from_logits apply_class_balancing"
).accepted
CHOICES = {
    "curve": ("ROC", "PR"),
    "summation_method": ("interpolation", "minoring", "majoring"),
    "average": ("micro", "macro", "weighted"),
    "class_aggregation": ("uniform_average", "variance_weighted_average"),
}
INTEGER_RANGES = {
    "k": (1, 10**6),
    "top_k": (1, 10**6),
    "class_id": (0, 10**6),
    "num_thresholds": (2, 10**5),
    "num_regressors": (0, 10**9),
    "gradient_accumulation_steps": (2, 10**9),
    "decay_steps": (1, 10**15),
    "first_decay_steps": (1, 10**15),
    "warmup_steps": (0, 10**15),
}
_LARGEST = 1e30
# Any other argument is a number that is not negative.
NUMBER_RANGE = (0.0, _LARGEST)
NUMBER_RANGES = {
    **dict.fromkeys(("momentum", "rho", "beta_1", "beta_2", "label_smoothing"), (0.0, 1.0)),
    **dict.fromkeys(("thresholds", "recall", "precision", "specificity", "sensitivity"), (0, 1.0)),
    **dict.fromkeys(("beta_2_decay", "learning_rate_power"), (-_LARGEST, 0.0)),
    "threshold": (-_LARGEST, _LARGEST),
}
