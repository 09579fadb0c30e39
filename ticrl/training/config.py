"""`TrainingConfig`: the hyperparameters of a training run, and their defaults for each model."""

import re
from typing import Any, Literal

from pydantic import Field, model_validator

from ticrl.config_base import BaseConfig, validate_config
from ticrl.models.hub import DEFAULT_MODEL, is_timm_config, read_model_config

MLP_PROXY = "head"
"""The name of the agent's default learner: an MLP on frozen embeddings."""

PROBE_MODEL = "probe"
"""The name of the teacher as the saved model. It has no training after the embeddings."""

_MUON_DEFAULTS = {"epochs": 16, "batch_size": 32, "optimizer": "muon"}
_BUILTIN_MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    "cnn": _MUON_DEFAULTS | {"image_size": 224, "learning_rate": 2e-3},
    # It hardly overfits within its default budget, so more augmentation would only cost time.
    "cnn-small": _MUON_DEFAULTS | {"image_size": 112, "learning_rate": 5e-3, "augmentation": 0},
    MLP_PROXY: {"epochs": 8, "image_size": 224, "learning_rate": 4e-3, "batch_size": 64},
    PROBE_MODEL: {},
}

# These architectures keep the field defaults. Batch normalization lets them tolerate a learning
# rate that would destroy a transformer's pretrained features.
_BATCH_NORM_CNN_PATTERN = re.compile(
    r"^(?!vit_).*(resne|regnet|efficientnet|mobilenet|densenet|rexnet|ghostnet|xception)"
)
# A pretrained transformer may have better features than the teacher, so it imitates them less.
_TRANSFORMER_DEFAULTS = {
    "learning_rate": 5e-5,
    "head_factor": 20,
    "max_gradient_norm": 1,
    "distillation_weight": 1,
}
# Augmentation would misalign the image and its word boxes, and the teacher reads no words.
_TEXT_INPUT_DEFAULTS = {"shift": 0, "augmentation": 0, "distillation_weight": 0}
# 512 tokens need much memory.
_OCR_MODEL_DEFAULTS: dict[str, dict[str, float]] = {
    "layoutlmv3": _TEXT_INPUT_DEFAULTS | {"batch_size": 16, "learning_rate": 2e-5},
    "udop": _TEXT_INPUT_DEFAULTS | {"batch_size": 8, "head_factor": 1},
}


class TrainingConfig(BaseConfig):
    """The hyperparameters of one training run, under any schedule.

    The field defaults are those of the default model. Validation applies the defaults of a built-in
    model and reads no files. `resolve` applies those of a pretrained model.
    """

    model: str = DEFAULT_MODEL
    """`cnn`, `cnn-small`, `probe`, or a pretrained model's hub name or directory. It determines the
    defaults of the other settings."""
    epochs: float = Field(8.0, gt=0, le=100_000)
    """The budget, in page views per training page. It is the same for every schedule."""
    image_size: int = Field(160, ge=32, le=1024)
    """The width and height of the model's input, in pixels."""
    learning_rate: float = Field(1e-3, gt=0)
    """The peak learning rate, between a linear warmup and a cosine decay."""
    batch_size: int = Field(32, ge=2)
    """The number of pages in one optimizer step, summed over all workers."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """`muon` uses Muon for the hidden convolution kernels, and AdamW for the other parameters."""
    weight_decay: float = Field(0.05, ge=0)
    """The decoupled weight decay. Biases and normalization parameters are exempt."""
    head_factor: float = Field(1.0, gt=0)
    """The factor on the learning rate of the classifier head."""
    max_gradient_norm: float | None = Field(None, gt=0)
    """Gradients are clipped to this global norm, if it is set."""
    ocr_language: str = Field("eng", pattern=r"^\w+(\+\w+)*$")
    """The Tesseract language, for a model with text input."""
    label_smoothing: float = Field(0.1, ge=0, lt=1)
    """The label smoothing of the cross-entropy loss."""
    shift: float = Field(0.04, ge=0, le=0.5)
    """Images are translated at random by up to this fraction of their size."""
    rounds: int = Field(25, ge=2, le=1_000_000)
    """The number of rounds, between which the budget is divided equally."""
    epochs_per_round: float | None = Field(None, gt=0)
    """The paper's u, which replaces `rounds`: each round makes this many passes over its selected
    pages, and evaluates the whole validation split."""
    augmentation: float = Field(0.5, ge=0, le=2)
    """The strength of random scale, skew and scanner noise. At 1, up to 20% of scale and 4°."""
    teacher_weight: float = Field(1.0, ge=0, le=1)
    """The weight of the teacher's posterior in each target. The given label has the rest."""
    distillation_weight: float = Field(12.0, ge=0)
    """The factor on the cosine distance between the projected features and the teacher's
    embedding."""

    @model_validator(mode="before")
    @classmethod
    def _apply_builtin_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return _BUILTIN_MODEL_DEFAULTS.get(str(values.get("model")), {}) | values

    @property
    def pretrained(self) -> bool:
        """Whether training starts from pretrained weights."""
        return self.model not in _BUILTIN_MODEL_DEFAULTS

    @property
    def uses_embeddings(self) -> bool:
        """Whether the model's inputs are embeddings instead of images."""
        return self.model == MLP_PROXY

    def resolve(self) -> "TrainingConfig":
        """Return a config in which the fields that were not set have the model's defaults.

        This reads the files of a pretrained model, so the driver calls it before it sends the
        config to workers. In the result every field is set, and resolving it again reads nothing.
        """
        if self.model_fields_set >= TrainingConfig.model_fields.keys():
            return self
        defaults = _read_fine_tuning_defaults(self.model) if self.pretrained else {}
        values = self.model_dump() | defaults | self.model_dump(exclude_unset=True)
        return validate_config(TrainingConfig, values)


def get_architecture_defaults(architecture: str) -> dict[str, float]:
    """Return the fine-tuning defaults of a timm architecture or a transformers model type."""
    defaults = {} if _BATCH_NORM_CNN_PATTERN.search(architecture) else _TRANSFORMER_DEFAULTS
    return defaults | _OCR_MODEL_DEFAULTS.get(architecture, {})


def _read_fine_tuning_defaults(model: str) -> dict[str, float]:
    """Return the defaults of the pretrained `model` that differ from the field defaults."""
    if model == DEFAULT_MODEL:
        return {}
    model_config = read_model_config(model)
    is_timm = is_timm_config(model_config)
    defaults = get_architecture_defaults(model_config["architecture" if is_timm else "model_type"])
    if is_timm:
        pretrained_config = model_config.get("pretrained_cfg", {})
        if pretrained_config.get("fixed_input_size"):
            return defaults | {"image_size": pretrained_config["input_size"][-1]}
        return defaults

    from ticrl.models.hf_models import infer_preprocessing

    return defaults | {"image_size": infer_preprocessing(model).image_size}
