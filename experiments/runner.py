"""Run the variants of an experiment, and save their results as CSV."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

import ticrl
from experiments.definitions import Variant

RESULTS_DIRECTORY = Path(__file__).with_name("results")
# These experiments compare the selection of pages alone, so no classifier learns from the teacher.
_HARD_LABEL_SETTINGS = {"model": "cnn-small", "measurer": "probe", "classifier.augmentation": 0}


def run_variant(
    variant: Variant,
    datasets: Mapping[str, str],
    output_directory: Path,
    overrides: Mapping[str, Any],
) -> pd.DataFrame:
    """Return a row per fit, and per seed for the linear probe. Finished fits are not repeated."""
    output_directory /= re.sub(r"\W+", "-", variant.name)
    settings = (
        _HARD_LABEL_SETTINGS | {"seeds": variant.seed_count} | variant.settings | dict(overrides)
    )
    if variant.agent_settings is not None:
        ticrl.train_agent(
            datasets["tuning"],
            output_directory / "agent",
            address=overrides.get("address"),
            measurer="probe",
            **variant.agent_settings,
        )
        settings["policy"] = output_directory / "agent" / "policy.safetensors"
    rows = []
    for label_noise in variant.label_noises:
        run_directory = output_directory / f"flipped-{label_noise:g}"
        ticrl.compare(
            datasets[variant.dataset],
            run_directory,
            **{"schedules": variant.schedules} | settings,
            label_noise=label_noise,
        )
        fit_results = json.loads((run_directory / "outcomes.json").read_bytes())
        rows += [{"variant": variant.name, "label_noise": label_noise} | row for row in fit_results]
    return pd.json_normalize(rows).sort_values(["label_noise", "schedule", "seed"])


def save_results(name: str, results: Sequence[pd.DataFrame]) -> None:
    """Merge `results` into `name`.csv, replacing rows of the same fit, to allow partial runs."""
    path = RESULTS_DIRECTORY / f"{name}.csv"
    rows = pd.concat([pd.read_csv(path), *results] if path.exists() else results)
    rows = rows.drop_duplicates(["variant", "label_noise", "schedule", "seed"], keep="last")
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    rows.round(5).to_csv(path, index=False)
