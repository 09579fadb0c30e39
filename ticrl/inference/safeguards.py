"""What is fitted after training to correct orientation, and to decide when to withhold a label."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ticrl.data.fingerprints import FINGERPRINT_IMAGE_SIZE, is_blank_page
from ticrl.data.transforms import resize_images
from ticrl.inference.novelty import NoveltyDetector
from ticrl.inference.orientation import OrientationModel
from ticrl.inference.precision_control import HeldOutPredictions
from ticrl.models.spec import ModelSpec, add_key_prefix, select_key_prefix

_MIN_BLANK_CLASS_FRACTION, _MIN_BLANK_CLASS_RATIO, _ALL_BLANK_FRACTION = 0.2, 4, 0.9


class Status(StrEnum):
    """The values of the column `status`. Only `OK` comes with a label."""

    OK = "ok"
    UNCERTAIN = "uncertain"
    UNKNOWN = "unknown"
    BLANK = "blank"


@dataclass(frozen=True)
class Safeguards:
    """The contents of a model's `safeguards`. The defaults rotate no page and withhold no label."""

    orientation: OrientationModel | None = None
    novelty: NoveltyDetector | None = None
    held_out: HeldOutPredictions | None = None
    withholds_blank: bool = False
    """False if the training data has a class for blank pages."""

    @classmethod
    def from_spec(cls, spec: ModelSpec | None) -> "Safeguards":
        """Restore the result of `to_spec`. None gives the defaults."""
        if spec is None:
            return cls()

        def load_part(part_class: Any, key: str) -> Any:
            if key not in spec.architecture:
                return None
            weights = select_key_prefix(spec.weights, f"{key}.")
            return part_class.from_spec(ModelSpec(spec.architecture[key], weights))

        return cls(
            orientation=load_part(OrientationModel, "orientation"),
            novelty=load_part(NoveltyDetector, "novelty"),
            held_out=load_part(HeldOutPredictions, "held_out"),
            withholds_blank=spec.architecture["withholds_blank"],
        )

    def to_spec(self) -> ModelSpec:
        """Return the parts under their keys in model files."""
        spec = ModelSpec({"withholds_blank": self.withholds_blank})
        for key, part in (
            ("orientation", self.orientation),
            ("novelty", self.novelty),
            ("held_out", self.held_out),
        ):
            if part is not None:
                part_spec = part.to_spec()
                spec.architecture[key] = part_spec.architecture
                spec.weights.update(add_key_prefix(part_spec.weights, f"{key}."))
        return spec

    def correct_images(self, images: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return `images` upright."""
        return self.orientation.correct_images(images) if self.orientation else images

    def compute_novelty_scores(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return `NoveltyDetector.compute_scores`, or zeros without a detector."""
        if self.novelty is None:
            return np.zeros(len(features), np.float32)
        return self.novelty.compute_scores(features)

    def assign_statuses(
        self,
        is_blank: NDArray[np.bool_],
        is_novel: NDArray[np.bool_],
        is_uncertain: NDArray[np.bool_] | bool = False,
    ) -> NDArray[np.str_]:
        """Return each row's `Status`. With a class for blank pages, they are never `UNKNOWN`."""
        conditions = [is_blank & self.withholds_blank, is_novel & ~is_blank, is_uncertain]
        choices = [Status.BLANK.value, Status.UNKNOWN.value, Status.UNCERTAIN.value]
        return np.select(conditions, choices, Status.OK.value)


def find_blank_pages(images: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return whether each grayscale or RGB page is blank, by the test that `audit` uses."""
    if images.ndim == 4:
        images = np.array([cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in images])
    return np.fromiter(map(is_blank_page, resize_images(images, FINGERPRINT_IMAGE_SIZE)), np.bool_)


def has_blank_class(is_blank: NDArray[np.bool_], labels: NDArray[np.int64]) -> bool:
    """Return whether blank pages are typical of some class.

    The empty backs of duplex scans are not, because they occur in every class.
    """
    for label in np.unique(labels[is_blank]):
        fraction, other_fraction = (is_blank[m].mean() for m in (labels == label, labels != label))
        min_fraction = max(_MIN_BLANK_CLASS_FRACTION, _MIN_BLANK_CLASS_RATIO * other_fraction)
        if fraction >= min(min_fraction, _ALL_BLANK_FRACTION):
            return True
    return False
