"""Write the artifacts of a run directly, with known values."""

import json

import numpy as np
import pandas as pd

from ticrl.data.fingerprints import compute_fingerprints
from ticrl.data.page_cache import DECODER_VERSION, build_page_key
from ticrl.storage.cache import get_cache_directory
from ticrl.storage.shards import ShardStore
from ticrl.storage.tables import write_table

MARKUP = '"><script>alert(1)</script><img src=x>'
FORMULA = r"$\nosuch{ 文書 $"
CLASSES = ("007", "NA", MARKUP, "=" + "long" * 40)


def write_pages(directory, classes=CLASSES, pages_per_class=20):
    """Half of each class is for training, in order of difficulty, and a quarter is for testing.

    A class's hardest page has a label issue and 0 views. Its last page is misclassified.
    """
    label, index = np.divmod(np.arange(len(classes) * pages_per_class), pages_per_class)
    names, next_names = np.array(classes)[label], np.roll(classes, -1)[label]
    train_count = pages_per_class // 2
    train, hardest = index < train_count, index == train_count - 1
    test = index >= pages_per_class * 3 // 4
    pages = pd.DataFrame({"label": names, "page": 1})
    pages["path"] = pages["label"] + "/" + pd.Series(index).astype("str") + ".png"
    pages["split"] = np.select([train, test], ["train", "test"], "val")
    scores = pages.assign(
        difficulty=pd.Series((index + 1) / train_count)[train],
        suggested_label=pd.Series(next_names)[hardest],
        wrong_probability=pd.Series(0.5 + label / len(classes) / 2)[hardest],
    )
    write_table(directory, "scores.csv", scores)
    directory.write_text("scoring.json", json.dumps({"label_noise": 0.1, "seconds": 12.0}))
    keys = [build_page_key(f"{directory.local.parent.name}{row}", 1, 224) for row in pages.index]
    write_table(directory, "keys.csv", pages[["path", "page"]].assign(key=keys))
    predicted = pd.Series(np.where(index == pages_per_class - 1, next_names, names))[test]
    views = pd.Series(np.where(hardest, 0, 8), dtype="Int64")[train]
    write_table(directory, "pages.csv", pages.assign(views=views, predicted_label=predicted))
    return keys


def cache_pages(keys):
    """The page of the n-th key has the gray level 3n."""
    pixels = np.ones((len(keys), 224, 224), np.uint8) * 3 * np.arange(len(keys))[:, None, None]
    store = ShardStore(get_cache_directory(f"pages-{DECODER_VERSION}-224"))
    columns = {"pixels": pixels.astype("u1"), "page_count": np.ones((len(keys), 1), np.int64)}
    columns["has_color"] = np.zeros((len(keys), 1), np.uint8)
    store.add(keys, columns | compute_fingerprints(columns["pixels"]))


def write_result(directory, **overrides):
    result = {"test_accuracy": 0.8, "page_views": 1234, "pages_used": 36, "seconds": 185.0}
    directory.write_text("result.json", json.dumps(result | {"val_accuracy": 0.75} | overrides))


def write_history(directory):
    columns = ["threshold", "share", "train_loss", "val_loss", "train_accuracy", "val_accuracy"]
    history = pd.DataFrame({"round": [1, 2, 3]} | {name: [0.3, 0.6, 0.9] for name in columns})
    write_table(directory, "history.csv", history)


def write_agent(directory):
    history = pd.DataFrame({"cycles": [4, 8, 12], "chosen": [False, True, False]})
    curves = {name: [0.1, 0.2, 0.3] for name in ("reward", "actor_loss", "q")}
    write_table(directory, "agent.csv", history.assign(**curves, val_accuracy=[None, 0.7, 0.6]))
    directory.write_text("policy.safetensors", "")


def write_results(directory, **accuracies):
    cost = {"page_views": 900, "pages_used": 30, "seconds": 4.0, "worst_class_accuracy": 0.4}
    rows = [
        {"schedule": name, "seed": seed, "test_accuracy": accuracy, **cost}
        for name, by_seed in accuracies.items()
        for seed, accuracy in enumerate(by_seed)
    ]
    write_table(directory, "results.csv", pd.DataFrame(rows))


def write_trials(directory):
    """Only `noise.sigma` has an effect. Trial 3 was selected, and the last one failed."""
    rng = np.random.default_rng(0)
    trial, sigma = np.arange(1, 25), rng.random(24)
    accuracy = pd.Series(0.6 + 0.1 * sigma + rng.normal(0, 0.005, 24))
    trials = {
        "trial": trial,
        "config/learner.model": [MARKUP, FORMULA, "a\x01b", None] * 6,
        "config/noise.sigma": sigma,
        "val_accuracy": accuracy[:-1],
        "seconds": 10.0,
        "fresh_val_accuracy": pd.Series({1: 0.61, 2: 0.655}),
        "chosen": trial == 3,
    }
    write_table(directory, "trials.csv", pd.DataFrame(trials, index=range(24)))
