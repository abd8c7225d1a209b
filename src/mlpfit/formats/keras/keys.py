"""The keys that a config may have. Each is read, or is known to change no prediction."""

from mlpfit.formats.cursor import Cursor

_OF_ANY_LAYER = (
    *("name", "trainable", "dtype", "autocast", "dynamic"),
    *("batch_input_shape", "batch_shape", "batch_size", "input_dim", "input_dtype", "input_shape"),
)
_OF_WEIGHTS = ("initializer", "regularizer", "constraint")
_OF_A_NORM = (
    *("axis", "epsilon", "center", "scale"),
    *(f"{role}_{option}" for role in ("gamma", "beta") for option in _OF_WEIGHTS),
)
_BY_CLASS = {
    "Model": ("layers", "input_layers", "output_layers", "build_input_shape"),
    "InputLayer": ("sparse", "ragged", "optional"),
    "Dense": (
        *("units", "activation", "use_bias"),
        *(f"{role}_{option}" for role in ("kernel", "bias") for option in _OF_WEIGHTS),
    ),
    **dict.fromkeys(("Dropout", "AlphaDropout", "GaussianDropout"), ("rate", "seed")),
    "GaussianNoise": ("stddev", "seed"),
    "Flatten": ("data_format",),
    "Reshape": ("target_shape",),
    "LayerNormalization": (*_OF_A_NORM, "rms_scaling"),
    "RMSNormalization": ("axis", "epsilon"),
    "BatchNormalization": (
        *_OF_A_NORM,
        *("momentum", "moving_mean_initializer", "moving_variance_initializer", "synchronized"),
        *("fused", "renorm", "renorm_clipping", "renorm_momentum"),
    ),
    "Normalization": ("axis", "mean", "variance", "invert"),
    "Rescaling": ("scale", "offset"),
    "Activation": ("activation",),
    "ReLU": ("max_value", "negative_slope", "threshold"),
    "LeakyReLU": ("alpha", "negative_slope"),
    "ELU": ("alpha",),
    "Softmax": ("axis", "robust_masking"),
}


def check_keys(kind: str, config: Cursor) -> None:
    """Refuse any other key, unless it is null, which is how Keras writes an option that is off."""
    for key, given in config.entries().items():
        if given and key not in _OF_ANY_LAYER and key not in _BY_CLASS.get(kind, ()):
            raise given.fault("which a net has no place for")
