"""How well the difficulty, `ticrl audit` and cleanlab detect injected label noise.

Usage: pip install '.[bench]'; python -m benchmarks.wrong_labels DATA
"""

import sys
import tempfile

import numpy as np
import pandas as pd
from cleanlab.filter import find_label_issues as find_cleanlab_issues
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict

import ticrl
from ticrl.data.dataset import load_dataset
from ticrl.data.label_noise import inject_label_noise
from ticrl.runtime.context import RayContext
from ticrl.scoring.config import ScorerConfig
from ticrl.scoring.kernel_probe import ConcatenatedEmbeddings
from ticrl.scoring.linear_probe import fit_probe
from ticrl.scoring.teacher import fit_teacher
from ticrl.workflows.score import extract_features


def compute_difficulty_auroc(data: str, seed: int) -> float:
    """Return the AUROC of the difficulty as a detector of flipped labels, at 20% label noise."""
    with tempfile.TemporaryDirectory() as output_directory:
        scores = ticrl.score(data, output_directory, seed=seed, label_noise=0.2)
    train = scores.query("split == 'train'")
    return float(roc_auc_score(train["label"] != train["original_label"], train["difficulty"]))


def compute_precision_recall(data: str) -> pd.DataFrame:
    """Return each detector's precision and recall at three levels of label noise."""
    dataset = load_dataset(data)
    with RayContext() as ray_context:
        features = extract_features(dataset, ScorerConfig(), ray_context)
    embeddings, num_classes = ConcatenatedEmbeddings(features.embeddings)[:], len(dataset.classes)
    rows = []
    for label_noise in (0.1, 0.2, 0.3):
        rng = np.random.default_rng(0)
        labels = inject_label_noise(dataset.labels, label_noise, num_classes, rng)
        probe = fit_probe(embeddings, labels, num_classes)
        teacher = fit_teacher(features.embeddings, labels, num_classes)
        issues = teacher.find_label_issues(labels, dataset.classes)
        flagged_indices = {"ticrl audit": issues.index.to_numpy()}
        for penalty in (1, 100, 500):
            model, inputs = LogisticRegression(alpha=penalty), probe.standardize(embeddings)
            probabilities = cross_val_predict(model, inputs, labels, cv=5, method="predict_proba")
            is_flagged = find_cleanlab_issues(labels, probabilities, n_jobs=1)
            flagged_indices[f"cleanlab, penalty {penalty}"] = np.flatnonzero(is_flagged)
        is_flipped = labels != dataset.labels
        for detector, indices in flagged_indices.items():
            hits = is_flipped[indices]
            rows.append((label_noise, detector, hits.mean(), hits.sum() / is_flipped.sum()))
    return pd.DataFrame(rows, columns=["label_noise", "detector", "precision", "recall"])


if __name__ == "__main__":
    aurocs = [round(compute_difficulty_auroc(sys.argv[1], seed), 3) for seed in range(5)]
    print(f"AUROC of the difficulty at 20% label noise, seeds 0 to 4: {aurocs}")
    print(compute_precision_recall(sys.argv[1]).round(3).to_string(index=False))
