"""The settings of the difficulty score, which users set under `measurer`."""

from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from ticrl.config_base import BaseConfig
from ticrl.data.transforms import DEFAULT_IMAGE_SIZE
from ticrl.models.encoders import EncoderConfig, EncoderOutput, get_default_encoder_config
from ticrl.models.hub import DEFAULT_ENCODER, DEFAULT_MODEL
from ticrl.random_streams import create_rng

FeatureName = Literal["canny", "hog", "contrast", "homogeneity", "similarity"]
FEATURE_NAMES: tuple[FeatureName, ...] = get_args(FeatureName)

PROBE_EMBEDDING = "probe"
"""The name of the input of the linear probe and of the random head, and of a CNN's embedding."""
SIMILARITY_EMBEDDING = "similarity"
"""The name of a separate embedding for the `similarity` feature. Only `paper` has one."""

_DEFAULT_LOSS_WEIGHTS = {"teacher": 0.95, "probe": 0.95, "paper": 0.5}
_LINEAR_PROBE_IMAGE_SIZE = 128
_PAPER_SIMILARITY_MODEL = "timm/resnet50.a1_in1k"


class ScorerConfig(BaseConfig):
    """How the difficulty of a training page is computed."""

    name: Literal["teacher", "probe", "paper"] = "teacher"
    """The source of the loss: a kernel probe with a noise model, a linear probe, or the paper's
    untrained head. Only `teacher` gives the classifier soft targets and color."""
    quality: Literal["best", "fast"] = "best"
    """The teacher's encoders: SigLIP and a ResNet-18, or the ResNet-18 alone."""
    mix: float | None = Field(None, ge=0, le=1)
    """The weight of the loss rank in the difficulty. The feature rank has the weight 1 - `mix`.
    The default is 0.5 for `paper`, and otherwise 0.95."""
    weights: tuple[Annotated[float, Field(ge=0)], ...] | None = Field(
        None, min_length=len(FEATURE_NAMES), max_length=len(FEATURE_NAMES)
    )
    """The weights of canny, hog, contrast, homogeneity and similarity. By default they are
    sampled from a Dirichlet distribution."""
    draw: int | None = Field(None, ge=0)
    """The seed of the Dirichlet sample. The default is the run's seed."""
    concentration: float = Field(1.0, gt=0)
    """The concentration parameter of the Dirichlet distribution."""
    without: FeatureName | None = None
    """A feature to exclude."""
    class_shares: Literal["by-doubt", "equal"] = "by-doubt"
    """With `by-doubt`, a threshold selects a smaller fraction of the classes that have a higher
    probe loss. With `equal`, it selects the same fraction of every class."""
    backbone: str | None = None
    """The Hub name or directory of a timm or transformers encoder. It replaces those of `quality`,
    the ResNet-18 of `probe`, or the ResNet-50 of the `paper` measurer's similarity feature."""
    loss_backbone: str = "timm/resnet18.a1_in1k"
    """The encoder under the untrained head of `paper`."""
    image_size: int | None = Field(None, ge=32, le=DEFAULT_IMAGE_SIZE)
    """The input size of the ResNet-18 or of `backbone`, in pixels. The default is 128 for a CNN,
    and a transformer's native size."""

    @model_validator(mode="before")
    @classmethod
    def _apply_default_image_size(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("name") not in ("probe", "paper"):
            return values
        return {"image_size": _LINEAR_PROBE_IMAGE_SIZE} | values

    @model_validator(mode="after")
    def _validate_weights(self) -> Self:
        if self.weights and not np.dot(self.weights, self._get_feature_mask()):
            raise ValueError("weights must be above 0 for at least one included feature")
        return self

    def get_loss_weight(self) -> float:
        """Return `mix`, or its default for this `name`."""
        return self.mix if self.mix is not None else _DEFAULT_LOSS_WEIGHTS[self.name]

    def get_feature_weights(self, seed: int) -> NDArray[np.float64]:
        """Return a weight for each of `FEATURE_NAMES`, normalized to sum to 1."""
        mask = self._get_feature_mask()
        weights = np.zeros(len(FEATURE_NAMES))
        if self.weights:
            weights[mask] = np.array(self.weights)[mask]
        else:
            rng = create_rng("feature_weights", seed if self.draw is None else self.draw)
            sample = rng.dirichlet(np.full(len(FEATURE_NAMES), self.concentration))
            # A very small concentration can put all of the weight on the excluded feature.
            weights[mask] = np.maximum(sample[mask], np.finfo(float).tiny)
        return np.asarray(weights / weights.sum())

    def get_encoder_configs(self) -> tuple[EncoderConfig, ...]:
        """Return the encoders to run. `run.json` records their weight digests in this order."""
        if self.name == "paper":
            similarity_model = self.backbone or _PAPER_SIMILARITY_MODEL
            return (
                EncoderConfig(
                    similarity_model, (EncoderOutput(SIMILARITY_EMBEDDING, pooling="raw_mean"),)
                ),
                EncoderConfig(
                    self.loss_backbone, (EncoderOutput(PROBE_EMBEDDING, pooling="raw_mean"),)
                ),
            )
        model = self.backbone or DEFAULT_MODEL
        if self.name == "probe":
            output = EncoderOutput(PROBE_EMBEDDING, stage=-2, grid_shape=(2, 2), pooling="raw_mean")
            image_size = self.image_size or _LINEAR_PROBE_IMAGE_SIZE
            return (EncoderConfig(model, (output,), image_size, "mixed"),)
        encoder = get_default_encoder_config(model, self.image_size, prefix=PROBE_EMBEDDING)
        if self.backbone or self.quality == "fast":
            return (encoder,)
        return encoder, get_default_encoder_config(DEFAULT_ENCODER, prefix="foundation")

    def _get_feature_mask(self) -> NDArray[np.bool_]:
        return np.array([name != self.without for name in FEATURE_NAMES])
