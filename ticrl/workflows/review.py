"""Choose the pages of an audit's `review.html`, and write it."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.data.corrected_dataset import match_corrections
from ticrl.data.corrections import NO_MATCH
from ticrl.data.dataset import Dataset
from ticrl.data.page_cache import PageCache, get_content_key
from ticrl.data.transforms import DEFAULT_IMAGE_SIZE
from ticrl.data.unlabeled import UnlabeledPages
from ticrl.report.render import read_thumbnails_option
from ticrl.report.review import render_review
from ticrl.report.review_images import PageReference, encode_page_images
from ticrl.scoring.linear_probe import RidgeProbe
from ticrl.scoring.review_ranking import (
    estimate_exclusion_probability,
    find_alternative_labels,
    select_pages_to_label,
)
from ticrl.scoring.teacher import Teacher
from ticrl.storage import artifacts
from ticrl.workflows.context import RunContext
from ticrl.workflows.run_directory import RunDirectory
from ticrl.workflows.score import extract_features, load_images

# The list has at least this many pages, because a consistent error looks like a correct label.
_MIN_LABELED_PAGES, _MAX_LABELED_PAGES = 100, 300
_MAX_UNLABELED_PAGES = 100


def write_review(
    directory: RunDirectory,
    context: RunContext,
    dataset: Dataset,
    unlabeled: UnlabeledPages | None,
    labels: NDArray[np.int64],
    probe: Teacher | RidgeProbe,
    issue_count: int,
) -> int:
    """Write `review.html` for `probe`, which was fitted on all `labels`. Return its page count."""
    count = min(max(issue_count, _MIN_LABELED_PAGES), _MAX_LABELED_PAGES)
    tables = [rank_labeled_pages(context, dataset, labels, probe).head(count)]
    files = dataset.files
    if unlabeled is not None:
        tables.append(_rank_unlabeled_pages(context, dataset, unlabeled, probe))
        files = files | unlabeled.files
    pages = pd.concat(tables, ignore_index=True)
    # Groups are numbered by first appearance, so each one has the rank of its best page.
    group_ids = pages.groupby(["label", "suggested_label"], sort=False).ngroup()
    pages = pages.iloc[np.argsort(group_ids, kind="stable")]
    pages = pages.assign(digest=pages["key"].map(get_content_key))

    images: Sequence[str] | None = None
    thumbnails = context.thumbnails
    if len(pages) and (read_thumbnails_option(directory) if thumbnails is None else thumbnails):
        has_color = PageCache(DEFAULT_IMAGE_SIZE).get_column("has_color", pages["key"].tolist())
        columns = pages["digest"], pages["page"], has_color[:].ravel().astype(bool).tolist()
        images = encode_page_images([*map(PageReference, *columns)], files)
    html = render_review(pages.drop(columns="key"), dataset.classes, images, dataset.corrections)
    directory.write_text(artifacts.REVIEW, html, owner_only=True)
    return len(pages)


def rank_labeled_pages(
    context: RunContext, dataset: Dataset, labels: NDArray[np.int64], probe: Teacher | RidgeProbe
) -> pd.DataFrame:
    """Return the unreviewed pages by the probability that their label is wrong or of no class."""
    wrong_probability = probe.compute_wrong_probability(labels)
    if dataset.corrections is not None and (source := dataset.uncorrected) is not None:
        positions = match_corrections(dataset.corrections, source)[0]
        is_reviewed = positions != NO_MATCH
        is_excluded = is_reviewed & dataset.corrections.table["label"].eq("").to_numpy()[positions]
        exclusion_probability = estimate_exclusion_probability(
            probe,
            extract_features(source, context.config.measurer, context.ray),
            source.labels,
            is_reviewed,
            is_excluded,
        )[~is_excluded]
        # Corrections keep the order of the pages, and append those that were unlabeled.
        rows = slice(len(exclusion_probability))
        wrong_probability[rows] += (1 - wrong_probability[rows]) * exclusion_probability
    classes = np.array(dataset.classes)
    pages = dataset.table.assign(
        key=dataset.keys,
        label=classes[labels],
        suggested_label=classes[find_alternative_labels(probe, labels)],
        probability=wrong_probability,
    )
    pages = pages[~dataset.trusted].sort_values("probability", ascending=False, kind="stable")
    # One correction applies to all copies of a file.
    return pages.drop_duplicates("key")


def _rank_unlabeled_pages(
    context: RunContext, dataset: Dataset, unlabeled: UnlabeledPages, probe: Teacher | RidgeProbe
) -> pd.DataFrame:
    measurer = context.config.measurer
    color = load_images(dataset, measurer, context.ray) is not dataset.pixels
    features = extract_features(unlabeled, measurer, context.ray, color=color)
    rows, probabilities = select_pages_to_label(probe, features, _MAX_UNLABELED_PAGES)
    return unlabeled.table.iloc[rows].assign(
        key=unlabeled.keys[rows],
        split="",
        label="",
        suggested_label=np.array(dataset.classes)[probabilities.argmax(axis=1)],
        probability=probabilities.max(axis=1),
    )
