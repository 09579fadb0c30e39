"""The teacher: a kernel probe and a noise model, which give a posterior over each true label.

It makes two passes. The first regresses onto the given labels, and takes some of the probe's own
errors for label noise. The second regresses onto the first one's posteriors, through which a
label slightly confirms itself. Their errors have opposite signs, so the teacher reports their mean,
and an interval that spans both.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import log_softmax, softmax

from ticrl.random_streams import create_rng
from ticrl.scoring.kernel_probe import (
    MAX_LANDMARKS,
    ConcatenatedEmbeddings,
    KernelProbe,
    KernelRidge,
)
from ticrl.scoring.noise_model import (
    NoiseEstimate,
    NoiseModel,
    fit_noise_model,
    is_interval_inconclusive,
)
from ticrl.scoring.trusted_labels import TrustedLabels
from ticrl.storage.shards import ShardedArray

# The regression is fitted on at most this many pages, which take 0.8 GB. It predicts the others.
_MAX_FIT_SAMPLES = 65_536
# A subsample keeps at least this fraction of an equal share for each class.
_MIN_CLASS_QUOTA = 0.25
# The threshold is low, because reviewing a page costs less than keeping a wrong label.
_MIN_ISSUE_PROBABILITY = 0.2


@dataclass(frozen=True)
class Teacher:
    """The teacher of one training set."""

    probe: KernelProbe
    """Gives calibrated logits of the true class, for new pages."""
    loo_logits: NDArray[np.float32]
    """Each training page's logits, from the regression fitted without that page."""
    posterior: NDArray[np.float32]
    """P(true class | page, label) for each training page."""
    noise: NoiseEstimate
    logit_scale: float
    """The standard deviation of `probe`'s logits on held-out pages."""
    has_trusted_labels: bool = False

    @property
    def label_noise(self) -> float:
        """The estimated fraction of wrong labels."""
        return self.noise.rate

    def describe_label_noise(self) -> str:
        """Return sentences with the estimate and its interval, which say if that is too wide."""
        noise = self.noise
        text = f"Estimated label noise: {noise.rate:.0%} ({noise.low:.0%} to {noise.high:.0%})."
        if is_interval_inconclusive(noise.low, noise.high):
            text += " The interval is wide: there are too few pages, or the classes overlap."
        return text

    def compute_logits(self, embeddings: Mapping[str, ShardedArray]) -> NDArray[np.float32]:
        """Return the logits of pages that the teacher was not fitted on."""
        return self.probe.compute_logits(self.concatenate_embeddings(embeddings))

    def predict_proba(self, embeddings: Mapping[str, ShardedArray]) -> NDArray[np.float32]:
        """Return the class probabilities of pages that the teacher was not fitted on."""
        return np.asarray(softmax(self.compute_logits(embeddings), axis=1), np.float32)

    def compute_soft_targets(self, labels: NDArray[np.int64], weight: float) -> NDArray[np.float32]:
        """Return `weight` times the posterior, plus 1 - `weight` times the one-hot `labels`."""
        targets = np.float32(weight) * self.posterior
        targets[np.arange(len(labels)), labels] += 1 - weight
        return targets

    def concatenate_embeddings(
        self, embeddings: Mapping[str, ShardedArray]
    ) -> ConcatenatedEmbeddings:
        """Return a view of `embeddings` in the layout of the probe's input."""
        return ConcatenatedEmbeddings(
            {name: embeddings[name] for name in self.probe.embedding_names}
        )

    def compute_wrong_probability(self, labels: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the probability that each training page's label is incorrect."""
        return 1 - self.posterior[np.arange(len(labels)), labels].astype(np.float64)

    def find_label_issues(self, labels: NDArray[np.int64], class_names: list[str]) -> pd.DataFrame:
        """Return the pages to check, indexed by position in `labels`, the likeliest error first.

        The columns are `suggested_label` and `wrong_probability`.
        """
        wrong_probability = self.compute_wrong_probability(labels)
        is_disputed = self.loo_logits.argmax(1) != labels
        if self.has_trusted_labels:
            # The probe agrees with a consistent error, which only the reviews reveal.
            is_disputed |= self.posterior.argmax(1) != labels
        rows = np.flatnonzero(is_disputed & (wrong_probability >= _MIN_ISSUE_PROBABILITY))
        alternatives = self.posterior[rows]
        alternatives[np.arange(len(rows)), labels[rows]] = -1
        columns = {
            "suggested_label": np.array(class_names)[alternatives.argmax(1)],
            "wrong_probability": wrong_probability[rows].round(3),
        }
        return pd.DataFrame(columns, index=rows).iloc[np.argsort(-wrong_probability[rows])]


def fit_teacher(
    embeddings: Mapping[str, ShardedArray],
    labels: NDArray[np.int64],
    num_classes: int,
    trusted: TrustedLabels | None = None,
) -> Teacher:
    """Fit the teacher to the named `embeddings` of the training pages, and their `labels`.

    The labels that `trusted` marks are certain, and correct the posteriors of similar pages.
    """
    if trusted is not None and not trusted.mask.any():
        trusted = None

    def compute_posterior(
        model: NoiseModel, scores: NDArray[np.float32], rows: NDArray[np.intp]
    ) -> NDArray[np.float32]:
        if trusted is None:
            return model.compute_posterior(scores, labels[rows])
        reviews, samples = trusted.select_rows(rows), _select_rows(embeddings, rows)
        posterior = model.compute_posterior(scores, reviews.restore_labels(labels[rows]))
        return reviews.correct_posterior(
            posterior, labels[rows], probes[0], ConcatenatedEmbeddings(samples)
        )

    fit_rows = _subsample_rows(labels, _MAX_FIT_SAMPLES, trusted)
    fit_labels = labels[fit_rows]
    ridge = KernelRidge(
        _select_rows(embeddings, fit_rows), _subsample_rows(fit_labels, MAX_LANDMARKS)
    )
    targets = np.eye(num_classes, dtype=np.float32)[fit_labels]
    probes: list[KernelProbe] = []
    models: list[NoiseModel] = []
    scores = np.empty((len(labels), 2, num_classes), np.float32)
    for index in range(2):
        probe, loo_scores = ridge.fit_targets(targets)
        model = fit_noise_model(loo_scores, fit_labels, scores_include_noise=index == 0)
        probes.append(probe)
        models.append(model)
        scores[fit_rows, index] = loo_scores
        if index == 0:
            targets = compute_posterior(model, loo_scores, fit_rows)
    del ridge

    all_rows = np.arange(len(labels))
    if len(other_rows := np.setdiff1d(all_rows, fit_rows)):
        # Both probes have the same landmarks, so one evaluation of the kernel serves them.
        stacked = replace(
            probes[0],
            coefficients=np.hstack([probe.coefficients for probe in probes]),
            bias=np.hstack([probe.bias for probe in probes]),
        )
        others = ConcatenatedEmbeddings(_select_rows(embeddings, other_rows))
        scores[other_rows] = stacked.compute_logits(others).reshape(-1, 2, num_classes)

    passes = list(zip(models, scores.swapaxes(0, 1), strict=True))
    posterior = np.mean([compute_posterior(m, s, all_rows) for m, s in passes], axis=0)
    rate = float(np.mean([model.estimate.rate for model in models]))
    bounds = [bound for model in models for bound in (model.estimate.low, model.estimate.high)]
    if trusted is not None:
        # The noise model knows neither which labels are certain, nor the errors that reviews imply.
        rate = max(0.0, float(1 - posterior[all_rows, labels].mean()))
        bounds = [min(bound, float(np.mean(~trusted.mask))) for bound in (*bounds, rate)]
    return Teacher(
        probe=replace(
            probes[-1],
            coefficients=(probes[-1].coefficients @ models[-1].weights).astype(np.float32),
            bias=models[-1].compute_logits(probes[-1].bias),
        ),
        loo_logits=np.mean([log_softmax(m.compute_logits(s), axis=1) for m, s in passes], axis=0),
        posterior=posterior,
        logit_scale=float(models[-1].compute_logits(loo_scores).std(axis=1).mean()),
        noise=NoiseEstimate(round(rate, 3), round(min(bounds), 3), round(max(bounds), 3)),
        has_trusted_labels=trusted is not None,
    )


def _subsample_rows(
    labels: NDArray[np.int64], max_count: int, trusted: TrustedLabels | None = None
) -> NDArray[np.intp]:
    """Return at most `max_count` sorted random rows: a quota for each class, then `trusted`."""
    if len(labels) <= max_count:
        return np.arange(len(labels))
    priorities = create_rng("teacher_subsample", 0).random(len(labels))
    class_ranks = pd.Series(priorities).groupby(labels).rank().to_numpy()
    priorities[class_ranks <= _MIN_CLASS_QUOTA * max_count / len(np.unique(labels))] -= 1
    if trusted is not None:
        priorities[trusted.mask & (priorities >= 0)] *= 1e-9
    return np.sort(np.argsort(priorities)[:max_count])


def _select_rows(
    embeddings: Mapping[str, ShardedArray], rows: NDArray[np.intp]
) -> dict[str, ShardedArray]:
    return {name: array.select_rows(rows) for name, array in embeddings.items()}
