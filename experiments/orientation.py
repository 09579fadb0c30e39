"""The accuracy of the `--quality fast` teacher on rotated test pages, with and without correction.

Usage: python -m experiments.orientation DATA [MAX_TEST_PAGES]
"""

import sys
import time

import numpy as np
import pandas as pd

from ticrl.data.dataset import load_dataset
from ticrl.inference.orientation import OrientationModel
from ticrl.inference.teacher_model import TeacherModel
from ticrl.models.device import configure_malloc
from ticrl.scoring.config import ScorerConfig
from ticrl.scoring.embeddings import extract_features_local
from ticrl.scoring.feature_cache import load_or_extract_features
from ticrl.scoring.teacher import fit_teacher
from ticrl.training.evaluation import compute_logits


def measure_rotations(data: str, max_test_pages: int = 800) -> pd.DataFrame:
    """Return percentages of test pages for each angle. The training embeddings are cached."""
    dataset = load_dataset(data)
    train, val, test = map(dataset.get_split_indices, ("train", "val", "test"))
    test = np.sort(np.random.default_rng(0).permutation(test)[:max_test_pages])
    train_images, test_images = dataset.pixels.select_rows(train), dataset.pixels[test]
    start = time.process_time()
    orientation = OrientationModel.fit(
        train_images, dataset.pixels.select_rows(val), seed=0, val_labels=dataset.labels[val]
    )
    print(f"Fitted on {len(train)} pages in {time.process_time() - start:.1f} CPU seconds.")
    if orientation is None:
        sys.exit("The orientation model is unreliable on this data.")
    views = [np.rot90(test_images, k, (1, 2)) for k in range(4)]
    start = time.process_time()
    remaining = [(k + orientation.predict_rotations(view)) % 4 for k, view in enumerate(views)]
    milliseconds = 1000 * (time.process_time() - start) / (4 * len(test))
    print(f"Predicted {len(test)} pages at {milliseconds:.1f} CPU ms each.", flush=True)

    configs = ScorerConfig(quality="fast").get_encoder_configs()
    features = load_or_extract_features(
        dataset.keys[train], train_images, configs, extract_features_local
    )
    teacher = fit_teacher(features.embeddings, dataset.labels[train], len(dataset.classes))
    model = TeacherModel.create(configs, teacher.probe)
    predictions = [compute_logits(model, view.copy(), exact=True).argmax(1) for view in views]
    is_correct = np.stack(predictions) == dataset.labels[test]
    columns = {
        "accuracy_uncorrected": is_correct.mean(1),
        "accuracy_corrected": is_correct[remaining, np.arange(len(test))].mean(1),
        "restored": (np.stack(remaining) == 0).mean(1),
    }
    return 100 * pd.DataFrame(columns, pd.Index([0, 90, 180, 270], name="angle"))


if __name__ == "__main__":
    configure_malloc()
    print(measure_rotations(sys.argv[1], *map(int, sys.argv[2:])).round(1).to_string())
