"""Train with aucurriculum's transfer teacher and linear pacing, in its own virtual environment.

Usage: python -m benchmarks.peers.aucurriculum_training TABLE MODEL VIEW_COUNT OUTPUT_DIRECTORY
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import aucurriculum.cli
import pandas as pd
import yaml

from benchmarks.baselines.models import BATCH_SIZE, IMAGE_SIZES, LEARNING_RATES, RESNET

_ADAPTERS = "benchmarks.peers.aucurriculum_adapters"
_NO_TRANSFORM = {"transform": {"type": "tabular"}}


def build_hydra_configs(model_name: str, step_count: int) -> dict[str, dict[str, Any]]:
    """Return each Hydra config by its path under `conf/`, without the suffix."""
    learning_rate, adapter = LEARNING_RATES[model_name], {"_target_": f"{_ADAPTERS}.ModelAdapter"}
    params = {"+seed": 1, "+batch_size": BATCH_SIZE, "+learning_rate": learning_rate}
    params |= {"dataset": "StudentPages", "model": "Student", "optimizer": "AdamWDecay"}
    params |= {"scheduler": "OneCycle", "curriculum": "Curriculum"}
    params |= {"curriculum/sampling": "Original", "curriculum/scoring": "Teacher"}
    params |= {"curriculum/pacing": "Linear", "curriculum.pacing.initial_size": 0.3}
    params |= {"curriculum.pacing.final_iteration": 0.5}
    return {
        "dataset/StudentPages": _build_dataset_config(IMAGE_SIZES[model_name]),
        "dataset/TeacherPages": _build_dataset_config(IMAGE_SIZES[RESNET]),
        "model/Student": _NO_TRANSFORM | adapter | {"name": model_name},
        "model/Pretrained": _NO_TRANSFORM | adapter | {"name": RESNET},
        "optimizer/AdamWDecay": {"_target_": "torch.optim.AdamW", "weight_decay": 0.05},
        "scheduler/OneCycle": {
            "_target_": "torch.optim.lr_scheduler.OneCycleLR",
            "max_lr": learning_rate,
            "total_steps": step_count,
            "pct_start": 0.15,
            "step_frequency": "batch",
        },
        "curriculum/scoring/Teacher": {
            "_target_": "aucurriculum.curricula.scoring.TransferTeacher",
            "type": "TransferTeacher",
            "model": "Pretrained",
            "dataset": "TeacherPages",
        },
        "curriculum": _build_job_config(
            "_aucurriculum_score_",
            {"curriculum/scoring": "Teacher"},
            correlation={"correlation_matrix": "all"},
        ),
        "config": _build_job_config(
            "_aucurriculum_train_",
            params,
            training_type="step",
            iterations=step_count,
            eval_frequency=step_count,
        ),
    }


def _build_dataset_config(image_size: int) -> dict[str, Any]:
    return _NO_TRANSFORM | {
        "_target_": "autrainer.datasets.BaseClassificationDataset",
        "path": ".",
        "features_subdir": "default",
        "index_column": "path",
        "target_column": "label",
        "file_type": "jpg",
        "file_handler": {f"{_ADAPTERS}.ImageFileHandler": {"image_size": image_size}},
        "criterion": {"autrainer.criterions.CrossEntropyLoss": {"label_smoothing": 0.1}},
        "metrics": ["autrainer.metrics.Accuracy"],
        "tracking_metric": "autrainer.metrics.Accuracy",
    }


def _build_job_config(base: str, params: dict[str, Any], **overrides: Any) -> dict[str, Any]:
    common = {"results_dir": "results", "experiment_id": "benchmark", "progress_bar": False}
    sweep = {"hydra": {"sweeper": {"params": params}}, "device": "cpu"}
    return {"defaults": [base, "_self_"], **common, **sweep, **overrides}


def main(table_path: str, model_name: str, view_count: str, output_directory: str) -> None:
    """Score, train and test, and print the test accuracy as JSON."""
    table = pd.read_csv(table_path)
    os.chdir(output_directory)
    Path("default").mkdir()
    for split, rows in table.groupby("split"):
        rows.to_csv(f"{split.replace('val', 'dev')}.csv", index=False)
    for stem, config in build_hydra_configs(model_name, int(view_count) // BATCH_SIZE).items():
        path = Path("conf", f"{stem}.yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(yaml.safe_dump(config | ({"id": path.stem} if "/" in stem else {})))
    for command in (aucurriculum.cli.curriculum, aucurriculum.cli.train):
        del sys.argv[1:]
        command()
    (results,) = Path("results").glob("benchmark/training/*/_test/test_holistic.yaml")
    print(json.dumps({"accuracy": yaml.safe_load(results.read_text())["accuracy"]["all"]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
