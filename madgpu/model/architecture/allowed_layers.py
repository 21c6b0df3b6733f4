"""What an architecture may contain: every class, argument and name that Keras will resolve.

Nothing here takes code, a path or a vocabulary file. Keep it so when adding to it.
"""

from __future__ import annotations

from madgpu.model.allow_lists.signatures import Signature, signature


def _each(names: str, arguments: str = "") -> dict[str, Signature]:
    """Gives several classes the same signature. `Conv?D` stands for Conv1D, Conv2D and Conv3D."""
    return {
        name.replace("?", rank): signature(arguments) for name in names.split() for rank in "123"
    }


def _weights(names: str) -> str:
    kinds = ("initializer", "regularizer", "constraint")
    return " ".join(f"{name}_{kind}" for name in names.split() for kind in kinds)


_AFFINE = f"activation use_bias {_weights('kernel bias')}"
_WINDOW = "kernel_size! strides padding data_format dilation_rate"
_DEPTHWISE = f"{_WINDOW} depth_multiplier activation use_bias {_weights('depthwise bias')}"
_CELL = f"{_AFFINE} {_weights('recurrent')} dropout recurrent_dropout seed"
_LSTM_CELL = f"{_CELL} recurrent_activation unit_forget_bias"
_GRU_CELL = f"{_CELL} recurrent_activation reset_after"
_SEQUENCE = "return_sequences return_state go_backwards zero_output_for_mask"
_NORMALIZATION = f"axis epsilon center scale {_weights('beta gamma')}"
_ATTENTION = f"dropout use_bias seed use_gate sliding_window {_weights('kernel bias')}"
_WARP = "fill_mode interpolation fill_value seed data_format"

COMMON_ARGUMENTS = ("name", "trainable", "dtype", "activity_regularizer")

# The layers that keras.applications defines for itself.
MODULES = {
    **dict.fromkeys(("LayerScale", "StochasticDepth"), "keras.src.applications.convnext"),
    "CustomScaleLayer": "keras.src.applications.inception_resnet_v2",
}

LAYERS = {
    **_each("LayerScale", "init_values! projection_dim!"),
    **_each("StochasticDepth", "drop_path_rate!"),
    **_each("CustomScaleLayer", "scale!"),
    **_each("Dense", f"units! {_AFFINE}"),
    **_each("EinsumDense", f"equation! output_shape! bias_axes {_AFFINE}"),
    **_each("Embedding", f"input_dim! output_dim! mask_zero {_weights('embeddings')}"),
    **_each("Activation", "activation!"),
    **_each("ReLU", "max_value negative_slope threshold"),
    **_each("LeakyReLU", "negative_slope"),
    **_each("PReLU", f"shared_axes {_weights('alpha')}"),
    **_each("ELU", "alpha"),
    **_each("Softmax Concatenate UnitNormalization", "axis"),
    **_each("Add Average Maximum Minimum Multiply Subtract Identity"),
    **_each("Dot", "axes! normalize"),
    **_each("Masking", "mask_value"),
    **_each("Conv?D", f"filters! {_WINDOW} groups {_AFFINE}"),
    **_each("Conv?DTranspose", f"filters! {_WINDOW} output_padding {_AFFINE}"),
    **_each("DepthwiseConv1D DepthwiseConv2D", _DEPTHWISE),
    **_each("SeparableConv1D SeparableConv2D", f"filters! {_DEPTHWISE} {_weights('pointwise')}"),
    **_each("MaxPooling?D", "pool_size strides padding data_format"),
    **_each("AveragePooling?D", "pool_size! strides padding data_format"),
    **_each("GlobalMaxPooling?D GlobalAveragePooling?D", "data_format keepdims"),
    **_each("BatchNormalization", f"{_NORMALIZATION} momentum"
            " moving_mean_initializer moving_variance_initializer"),
    **_each("LayerNormalization", f"{_NORMALIZATION} rms_scaling"),
    **_each("GroupNormalization", f"{_NORMALIZATION} groups"),
    **_each("RMSNormalization", "axis epsilon"),
    **_each("Dropout AlphaDropout", "rate! noise_shape seed"),
    **_each("GaussianDropout SpatialDropout1D", "rate! seed"),
    **_each("SpatialDropout2D SpatialDropout3D", "rate! seed data_format"),
    **_each("GaussianNoise", "stddev! seed"),
    **_each("ActivityRegularization", "l1 l2"),
    **_each("Flatten", "data_format"),
    **_each("Reshape", "target_shape!"),
    **_each("Permute", "dims!"),
    **_each("RepeatVector", "n!"),
    **_each("Cropping1D", "cropping"),
    **_each("Cropping2D Cropping3D", "cropping data_format"),
    **_each("ZeroPadding?D", "padding data_format"),
    **_each("UpSampling1D", "size"),
    **_each("UpSampling2D", "size data_format interpolation"),
    **_each("UpSampling3D", "size data_format"),
    **_each("SimpleRNN", f"units! {_CELL} {_SEQUENCE}"),
    **_each("LSTM", f"units! {_LSTM_CELL} {_SEQUENCE}"),
    **_each("GRU", f"units! {_GRU_CELL} {_SEQUENCE}"),
    **_each("ConvLSTM?D", f"filters! {_WINDOW} {_LSTM_CELL} {_SEQUENCE}"),
    **_each("SimpleRNNCell", f"units! {_CELL}"),
    **_each("LSTMCell", f"units! {_LSTM_CELL}"),
    **_each("GRUCell", f"units! {_GRU_CELL}"),
    **_each("StackedRNNCells", "cells!"),
    **_each("RNN", f"cell! {_SEQUENCE}"),
    **_each("Bidirectional", "layer! backward_layer merge_mode"),
    **_each("TimeDistributed", "layer!"),
    **_each("Pipeline", "layers!"),
    **_each("Attention", "use_scale score_mode dropout seed"),
    **_each("AdditiveAttention", "use_scale dropout seed"),
    **_each("MultiHeadAttention",
            f"num_heads! key_dim! value_dim output_shape attention_axes {_ATTENTION}"),
    **_each("GroupQueryAttention GroupedQueryAttention",
            f"head_dim! num_query_heads! num_key_value_heads! {_ATTENTION}"),
    **_each("Rescaling", "scale! offset"),
    **_each("Normalization", "axis mean variance invert"),
    **_each("CategoryEncoding", "num_tokens! output_mode"),
    **_each("CenterCrop", "height! width! data_format"),
    **_each("Resizing", "height! width! interpolation crop_to_aspect_ratio pad_to_aspect_ratio"
            " fill_mode fill_value antialias data_format"),
    **_each("RandomCrop", "height! width! seed data_format"),
    **_each("RandomFlip", "mode seed data_format"),
    **_each("RandomRotation", f"factor! {_WARP}"),
    **_each("RandomTranslation", f"height_factor! width_factor! {_WARP}"),
    **_each("RandomZoom", f"height_factor! width_factor {_WARP}"),
    **_each("RandomBrightness RandomContrast", "factor! value_range seed data_format"),
}  # fmt: skip

# INNER_LAYERS lists the classes that may be nested in each argument of a layer. TimeDistributed is
# the exception, and takes any layer. Keras copies some inner layers several times, so free nesting
# would make a small JSON text exponentially slow to build.
_CELLS = ("SimpleRNNCell", "LSTMCell", "GRUCell")
_RECURRENT = ("SimpleRNN", "LSTM", "GRU", "RNN", "ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D")
_ACTIVATION_LAYERS = ("ReLU", "LeakyReLU", "PReLU", "ELU", "Softmax", "Pipeline")
INNER_LAYERS = {
    "activation": _ACTIVATION_LAYERS,
    "recurrent_activation": _ACTIVATION_LAYERS,
    "cell": (*_CELLS, "StackedRNNCells"),
    "cells": _CELLS,
    "layer": _RECURRENT,
    "backward_layer": _RECURRENT,
    "layers": tuple(
        name
        for name, arguments in LAYERS.items()
        if not {"activation", "cell", "cells", "layer", "layers"} & set(arguments.accepted)
    ),
}

LAYER_ALIASES = {
    alias.replace("?", rank): name.replace("?", rank)
    for rank in "123"
    for alias, name in {
        "Convolution?D": "Conv?D",
        "Convolution?DTranspose": "Conv?DTranspose",
        "SeparableConvolution?D": "SeparableConv?D",
        "MaxPool?D": "MaxPooling?D",
        "AvgPool?D": "AveragePooling?D",
        "GlobalMaxPool?D": "GlobalMaxPooling?D",
        "GlobalAvgPool?D": "GlobalAveragePooling?D",
        "BatchNormalizationV?": "BatchNormalization",
        "Input": "InputLayer",
        "Model": "Functional",
    }.items()
}

# The operations that `x + y` and `keras.ops` put into a functional graph, grouped by the module
# that defines them.
OPERATIONS = {
    "keras.src.ops.numpy": {
        **_each("Add Subtract Multiply Divide TrueDivide FloorDivide Mod Power Matmul Negative"),
        **_each("Abs Absolute Exp Log Log1p Sqrt Square Sin Cos Tanh Maximum Minimum"),
        **_each("Equal NotEqual Less LessEqual Greater GreaterEqual Where GetItem"),
        **_each("LogicalAnd LogicalOr LogicalNot"),
        **_each("Mean Sum Std Var Any All", "axis keepdims"),
        **_each("Max Min", "axis keepdims initial"),
        **_each("Concatenate Stack ExpandDims Squeeze", "axis"),
        **_each("Clip", "x_min! x_max!"),
        **_each("Reshape", "newshape!"),
        **_each("Transpose", "axes"),
        **_each("Swapaxes", "axis1! axis2!"),
    },
    "keras.src.ops.nn": {
        **_each("Relu Relu6 Sigmoid Softplus Silu Selu"),
        **_each("Softmax LogSoftmax", "axis"),
        **_each("LeakyRelu", "negative_slope"),
        **_each("Elu", "alpha"),
        **_each("Gelu", "approximate"),
    },
    "keras.src.ops.core": {**_each("Cast", "dtype!"), **_each("StopGradient")},
    "keras.src.activations.activations": _each("ReLU", "negative_slope max_value threshold"),
}

CALL_ARGUMENTS = signature(
    "training mask initial_state query value key attention_mask query_mask value_mask key_mask"
    " use_causal_mask return_attention_scores inputs sequences"
).accepted

INITIALIZERS = {
    **_each("Zeros Ones"),
    **_each("Constant", "value"),
    **_each("Identity", "gain"),
    **_each("Orthogonal", "gain seed"),
    **_each("RandomNormal TruncatedNormal", "mean stddev seed"),
    **_each("RandomUniform", "minval maxval seed"),
    **_each("VarianceScaling", "scale mode distribution seed input_axes output_axes"),
    **_each(
        "GlorotNormal GlorotUniform HeNormal HeUniform LecunNormal LecunUniform",
        "seed input_axes output_axes",
    ),
}
REGULARIZERS = {
    **_each("L1", "l1"),
    **_each("L2", "l2"),
    **_each("L1L2", "l1 l2"),
    **_each("OrthogonalRegularizer", "factor mode"),
}
CONSTRAINTS = {
    **_each("NonNeg"),
    **_each("UnitNorm", "axis"),
    **_each("MaxNorm", "max_value axis"),
    **_each("MinMaxNorm", "min_value max_value rate axis"),
}
# The classes that an argument accepts, keyed by the last word of the argument's name, such as
# "initializer" in `kernel_initializer`.
WEIGHT_HELPERS = {
    "initializer": INITIALIZERS,
    "regularizer": REGULARIZERS,
    "constraint": CONSTRAINTS,
}
WEIGHT_HELPER_ALIASES = {
    "zero": "Zeros",
    "one": "Ones",
    "uniform": "RandomUniform",
    "normal": "RandomNormal",
    "OrthogonalInitializer": "Orthogonal",
    "IdentityInitializer": "Identity",
}

ACTIVATIONS = signature(
    "celu elu exponential gelu glu hard_shrink hard_sigmoid hard_silu hard_swish hard_tanh"
    " leaky_relu linear log_sigmoid log_softmax mish relu relu6 selu sigmoid silu soft_shrink"
    " softmax softplus softsign sparse_plus sparse_sigmoid sparsemax squareplus swish tanh"
    " tanh_shrink"
).accepted

# Weights stay float32 under each of these.
DTYPE_POLICIES = ("float32", "mixed_float16", "mixed_bfloat16")
TENSOR_DTYPES = signature(
    "float32 float16 bfloat16 bool int8 int16 int32 int64 uint8 uint16 uint32"
).accepted

# These arguments take one of a few words. Besides them, only names, einsum subscripts and the
# arguments listed above may be text.
CHOICES = {
    argument: tuple(words.split())
    for argument, words in {
        "padding": "valid same causal",
        "data_format": "channels_last channels_first",
        "interpolation": "nearest bilinear bicubic lanczos3 lanczos5",
        "fill_mode": "constant reflect wrap nearest",
        "merge_mode": "concat sum mul ave",
        "score_mode": "dot concat",
        "output_mode": "one_hot multi_hot count",
        "distribution": "truncated_normal untruncated_normal normal uniform",
        "mode": "fan_in fan_out fan_avg rows columns horizontal vertical horizontal_and_vertical",
    }.items()
}

SIZES = signature(
    "units filters input_dim output_dim num_heads key_dim head_dim num_query_heads"
    " num_key_value_heads num_tokens depth_multiplier n height width"
).accepted

# These change how Keras computes a layer, not what it computes.
IGNORED_ARGUMENTS = signature(
    "unroll use_cudnn implementation fused synchronized flash_attention autocast"
    " renorm_momentum lora_alpha rng_type"
).accepted

# These arguments are dropped when they are null or false, so that a newer Keras's JSON loads in an
# older one. When they are set, they are refused unless the class's signature lists them.
OFF_BY_DEFAULT = signature(
    "stateful time_major causal sparse ragged optional renorm renorm_clipping virtual_batch_size"
    " adjustment rms_scaling lora_rank quantization_config use_gate sliding_window input_axes"
    " output_axes output_padding noise_shape bounding_box_format activity_regularizer weights"
).accepted
