"""Remove label issues with cleanlab, on the embeddings of a pretrained ResNet-18."""

import pandas as pd
from cleanlab.filter import find_label_issues
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale

from benchmarks.baselines.data import compute_outputs
from benchmarks.baselines.models import IMAGE_SIZES, RESNET, create_model


def drop_label_issues(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `table` whose label cleanlab does not flag."""
    encoder, paths = create_model(RESNET, num_classes=0), table["path"].tolist()
    embeddings = compute_outputs(encoder, paths, IMAGE_SIZES[RESNET]).numpy()
    model, labels = LogisticRegression(alpha=100), table["label"].to_numpy()
    probabilities = cross_val_predict(model, scale(embeddings), labels, method="predict_proba")
    return table[~find_label_issues(labels, probabilities, n_jobs=1)]
