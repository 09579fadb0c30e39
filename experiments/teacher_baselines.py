"""scikit-learn and cleanlab on TiCRL's embeddings, splits and flipped labels.

Like the saved teacher, they learn from the training and the validation split.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from ticrl.scoring.kernel_probe import ConcatenatedEmbeddings
from ticrl.workflows.context import RunContext
from ticrl.workflows.score import featurize_dataset

BASELINES = ("svc", "svc-tuned", "cleanlab")
_SVC_COSTS = (1, 3, 10)
_LOGISTIC_PENALTIES = (30, 300, 3000)


def evaluate_baseline(
    name: str, data: Path, settings: dict[str, Any]
) -> tuple[pd.DataFrame, dict[str, float]]:
    """Return the test pages with their `predicted_label`, and the metrics.

    `svc` has scikit-learn's defaults on SigLIP's pooled output. The others get all of the teacher's
    embeddings, and choose their regularization on the validation split.
    """
    context = RunContext.create(data, **settings)
    with context.ray:
        dataset = context.load_dataset()
        featurized = featurize_dataset(dataset, context.config, context.ray)
    embeddings, labels = featurized.features.embeddings, featurized.labels
    source = (
        embeddings["foundation_pooler"] if name == "svc" else ConcatenatedEmbeddings(embeddings)
    )
    train, val = featurized.train_indices, featurized.val_indices
    fit = np.union1d(train, val)
    test = np.flatnonzero((dataset.table["split"] == "test") & ~dataset.leaked)
    inputs = (
        StandardScaler().fit(source[fit].astype(np.float32)).transform(source[:].astype(np.float32))
    )

    def select_model(models: list[Any], rows: NDArray[Any]) -> Any:
        return max(
            models, key=lambda m: m.fit(rows[train], labels[train]).score(rows[val], labels[val])
        )

    metrics = {}
    if name == "svc":
        predictions = SVC(gamma="auto").fit(inputs[fit], labels[fit]).predict(inputs[test])
    elif name == "svc-tuned":
        # The RBF kernel of `gamma="auto"`, computed once.
        kernel = rbf_kernel(inputs, inputs[fit])
        models = [SVC(kernel="precomputed", C=cost) for cost in _SVC_COSTS]
        model = select_model(models, kernel[:, np.isin(fit, train)])
        predictions = model.fit(kernel[fit], labels[fit]).predict(kernel[test])
    else:
        from cleanlab.filter import find_label_issues
        from cleanlab.rank import get_label_quality_scores

        models = [LogisticRegression(alpha=penalty, tol=1e-3) for penalty in _LOGISTIC_PENALTIES]
        model = select_model(models, inputs)
        probabilities = cross_val_predict(model, inputs[fit], labels[fit], method="predict_proba")
        kept = fit[~find_label_issues(labels[fit], probabilities, n_jobs=1)]
        predictions = model.fit(inputs[kept], labels[kept]).predict(inputs[test])
        if (is_flipped := labels[fit] != dataset.labels[fit]).any():
            quality = get_label_quality_scores(labels[fit], probabilities)
            metrics["auroc"] = roc_auc_score(is_flipped, -quality)
    metrics["test_accuracy"] = np.mean(predictions == labels[test])
    pages = dataset.table.iloc[test].assign(predicted_label=np.array(dataset.classes)[predictions])
    return pages, metrics
