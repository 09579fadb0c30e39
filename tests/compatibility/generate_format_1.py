"""Write `format_1/` with the code of commit 5c6f711, whose internal modules this script imports.

Run: PYTHONPATH=<checkout of 5c6f711> python tests/compatibility/generate_format_1.py
"""

import json
import os
import shutil
import tempfile
from contextlib import chdir, contextmanager
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import pandas as pd
import torch

import ticrl

OUTPUT_DIRECTORY = Path(__file__).resolve().with_name("format_1")
RUNS = Path("runs")
# Reports and TensorBoard events are derived from the other files, and are never read back.
IGNORE_DERIVED = shutil.ignore_patterns("report.html", "tensorboard", ".lock")
METRIC_NAMES = ("train_loss", "val_loss", "train_accuracy", "val_accuracy")
CHECKPOINT_ROUND = 3

CNN = {"model": "cnn-small", "image_size": 32, "epochs": 6, "rounds": 6, "batch_size": 8}
TIMM = CNN | {"model": "pretrained/timm", "learning_rate": 5e-3, "head_factor": 3}
TRANSFORMER = TIMM | {"model": "pretrained/transformers", "learning_rate": 1e-3}
AGENT = {
    "learner": {"rounds": 6, "batch_size": 8},
    "agent": {"cycles": 6, "validation_cycles": 1, "candidates": 3, "hidden": 8, "batch_size": 8},
}
POLICY = "policies/random.safetensors"
UNFINISHED_FITS = {
    "fit_muon": {"classifier": CNN},
    "fit_adamw_timm": {"classifier": TIMM, "policy": POLICY, "label_noise": 0.2, "seed": 1},
    "fit_adamw_transformers": {"classifier": TRANSFORMER, "schedule": "linear"},
    **{
        f"fit_{schedule.replace('-', '_')}": {
            "classifier": TIMM,
            "policy": POLICY,
            "schedule": schedule,
        }
        for schedule in ("ema", "infobatch", "random-order", "resample")
    },
}
SWEEP_SPEC = "search: grid\nfinalists: 2\nfinal_cycles: 2\nspace:\n  noise.sigma: [0.2, 0.6]\n"


def write_pages():
    """Write generated pages, downscaled to keep the repository small."""
    generated = import_module("ticrl.pages.generated")
    for directory, count, seed in (("pages", 75, 0), ("inbox", 6, 1)):
        generated.generate_pages(Path(directory), pages=count, classes=3, seed=seed)
        for path in Path(directory).rglob("*.jpg"):
            image = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
            image = cv2.resize(image, (96, 128), interpolation=cv2.INTER_AREA)
            cv2.imwrite(str(path), image, [cv2.IMWRITE_JPEG_QUALITY, 70])


def write_pretrained_models():
    import timm
    import transformers

    torch.manual_seed(0)
    model_args = {"channels": [8] * 4, "layers": [1] * 4, "stem_type": "deep", "stem_width": 4}
    timm.models._hub.save_for_hf(
        timm.create_model("resnet18", num_classes=2, **model_args),
        "pretrained/timm",
        model_args=model_args,
        safe_serialization=True,
    )
    config = transformers.ViTConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        patch_size=8,
        image_size=32,
    )
    transformers.ViTForImageClassification(config).save_pretrained("pretrained/transformers")
    transformers.ViTImageProcessor(
        size={"height": 32, "width": 32}, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4]
    ).save_pretrained("pretrained/transformers")


def write_random_policies():
    """Write policies with random weights, whose actions depend on every observation."""
    state, policy = (import_module(f"ticrl.curriculum.{name}") for name in ("state", "policy"))
    rng, weights = np.random.default_rng(0), {}
    for layer, shape in enumerate([(8, state.OBSERVATION_SIZE), (8, 8), (1, 8)]):
        weights[f"{layer}.weight"] = rng.normal(0, shape[1] ** -0.5, shape).astype(np.float32)
        weights[f"{layer}.bias"] = rng.normal(0, 0.1, shape[0]).astype(np.float32)
    Path("policies").mkdir()
    for name, control in (
        ("random", state.Control(max_step=0.03, start=0.6)),
        ("random_paper", state.Control(state="paper", max_step=0.01, start=0.5)),
    ):
        content = policy.Policy(weights, control, rounds=10).to_bytes()
        Path(f"policies/{name}.safetensors").write_bytes(content)


def copy_run(source, name):
    shutil.copytree(source, RUNS / name, ignore=IGNORE_DERIVED)


def read_columns(path):
    return json.loads(json.dumps(pd.read_csv(path).to_dict("list")).replace("NaN", "null"))


@contextmanager
def snapshot_after(owner, function_name, source, conditions):
    """Copy `source` to `runs/<name>` after the first call for which `conditions[name]` holds."""
    original = getattr(owner, function_name)

    def call_and_copy(*args):
        original(*args)
        for name, condition in conditions.items():
            if not (RUNS / name).exists() and condition(*args):
                copy_run(source, name)

    with patch.object(owner, function_name, call_and_copy):
        yield


def copy_for_resume(name):
    return shutil.copytree(RUNS / name, Path("scratch") / f"{name}_resumed")


def predict_inbox(run):
    return ticrl.predict(run, "inbox").to_dict("list")


def record_unfinished_fit(name, settings):
    training, out = import_module("ticrl.workflows.training"), f"scratch/{name}"
    conditions = {name: lambda _directory, _file, history: len(history) == CHECKPOINT_ROUND}
    with (
        patch.object(training, "_TRAINING_TO_SAVING", 0),
        snapshot_after(training, "write_table", out, conditions),
    ):
        ticrl.fit("pages", out, **settings)
    resumed = copy_for_resume(name)
    ticrl.fit("pages", resumed, **settings)
    return {
        "settings": settings,
        "history": read_columns(resumed / "history.csv"),
        "views": read_columns(resumed / "pages.csv")["views"],
        "predictions": predict_inbox(resumed),
    }


def record_finished_run(name, function_name, settings):
    result = getattr(ticrl, function_name)("pages", f"scratch/{name}", **settings)
    copy_run(f"scratch/{name}", name)
    return {"function": function_name, "settings": settings, "result": asdict(result)}


def step_scheduler(scheduler, metrics):
    return [scheduler.threshold, *(scheduler.step(**row) for row in metrics)]


def record_unfinished_agents(metrics):
    conditions = {
        "agent_midway": lambda _directory, _file, history: len(history) == 2,
        "agent_last_iteration": lambda _directory, _file, history: len(history) == 3,
    }
    teaching = import_module("ticrl.workflows.teaching")
    with snapshot_after(teaching, "write_table", "scratch/agent", conditions):
        ticrl.train_agent("pages", "scratch/agent", workers=1, **AGENT)
    expected = {}
    for name in conditions:
        resumed = copy_for_resume(name)
        ticrl.train_agent("pages", resumed, workers=1, **AGENT)
        scheduler = ticrl.Scheduler.load(resumed / "policy.safetensors", rounds=10, start=0.5)
        expected[name] = {
            "settings": AGENT,
            "history": read_columns(resumed / "agent.csv"),
            "thresholds": step_scheduler(scheduler, metrics),
        }
    return expected


def record_unfinished_sweep():
    """Stop with the first trial finished, and the second after one of its three steps."""
    Path("sweep.yaml").write_text(SWEEP_SPEC)
    ledger_class = import_module("ticrl.distributed.sweep.ledger").Ledger
    conditions = {"sweep": lambda ledger, *_: len(ledger.records) == 2}
    with snapshot_after(ledger_class, "record", "scratch/sweep", conditions):
        ticrl.sweep("sweep.yaml", "pages", "scratch/sweep", workers=1, **AGENT)
    resumed = copy_for_resume("sweep")
    ticrl.sweep("sweep.yaml", "pages", resumed, workers=1, **AGENT)
    return {"settings": AGENT, "trials": read_columns(resumed / "trials.csv")}


def record_comparison():
    settings = {"classifier": TIMM, "policy": POLICY, "schedules": ["standard"], "seeds": 1}
    ticrl.compare("pages", "scratch/compare", **settings)
    copy_run("scratch/compare", "compare")
    return {"settings": settings}


def record_scheduler(policy, metrics):
    scheduler = ticrl.Scheduler.load(policy, rounds=10, start=0.5)
    thresholds = step_scheduler(scheduler, metrics[:4])
    state = scheduler.state_dict()
    return {"state": state, "thresholds": thresholds + step_scheduler(scheduler, metrics[4:])[1:]}


def record_sampler(scores, arguments, metrics):
    row_count = len(arguments["labels"])
    sampler = ticrl.CurriculumSampler(range(row_count), scores, **arguments)
    for row in metrics[:2]:
        list(sampler)
        sampler.step(**row)
    expected = {"scores": scores, "arguments": arguments, "rounds": []}
    expected["between_rounds"] = sampler.state_dict()
    for row in metrics[2:]:
        threshold, selected, indices = sampler.threshold, sampler.selected().tolist(), list(sampler)
        expected.setdefault("within_round", sampler.state_dict())
        expected["rounds"].append(
            {"threshold": threshold, "selected": selected, "indices": indices}
        )
        sampler.step(**row)
    return expected


def record_default_directory(function_name, settings):
    existing = set(RUNS.iterdir())
    getattr(ticrl, function_name)("pages", **settings)
    (directory,) = set(RUNS.iterdir()) - existing
    shutil.rmtree(directory)
    return {"function": function_name, "settings": settings, "directory": directory.name}


def record_expected():
    rows = np.random.default_rng(0).uniform(0.05, 1, (8, len(METRIC_NAMES))).round(3).tolist()
    metrics = [dict(zip(METRIC_NAMES, row, strict=True)) for row in rows]
    expected = {"metrics": metrics}
    expected["unfinished_fits"] = {
        name: record_unfinished_fit(name, settings) for name, settings in UNFINISHED_FITS.items()
    }
    expected["default_directories"] = {
        "score": record_default_directory("score", {"seed": 2}),
        "fit": record_default_directory("fit", UNFINISHED_FITS["fit_adamw_timm"]),
    }
    with import_module("ticrl.runtime.session").ray_session():
        expected["finished_runs"] = {
            "finished": record_finished_run("finished", "run", {"classifier": CNN, **AGENT}),
            "label_noise": record_finished_run(
                "label_noise", "fit", {"classifier": TIMM, "label_noise": 0.3, "seed": 3}
            ),
        }
        expected["unfinished_agents"] = record_unfinished_agents(metrics)
        expected["sweep"] = record_unfinished_sweep()
        expected["compare"] = record_comparison()

    Path("models").mkdir()
    for library in ("timm", "transformers"):
        source = f"scratch/fit_adamw_{library}/model.safetensors"
        shutil.copy(source, f"models/{library}.safetensors")
    models = ("runs/finished", "models/timm.safetensors", "models/transformers.safetensors")
    expected["models"] = {model: predict_inbox(model) for model in models}
    policies = (POLICY, "policies/random_paper.safetensors", "runs/finished/policy.safetensors")
    expected["schedulers"] = {policy: record_scheduler(policy, metrics) for policy in policies}

    table = pd.read_csv("runs/finished/scores.csv")
    arguments = {"rounds": 10, "policy": POLICY, "seed": 5}
    from_run = {"paths": table["path"].tolist(), "labels": table["label"].tolist()}
    tied_scores, labels = [index % 4 for index in range(30)], [index % 3 for index in range(30)]
    expected["samplers"] = {
        "run_scores": record_sampler(
            "runs/finished", arguments | from_run | {"skip_unscored": True}, metrics
        ),
        "tied_scores": record_sampler(tied_scores, arguments | {"labels": labels}, metrics),
    }
    return expected


def main():
    if not Path(ticrl.__file__).with_name("extras.py").exists():
        raise SystemExit(f"{ticrl.__file__} is not from commit 5c6f711. Set PYTHONPATH.")
    print(f"Generating with {ticrl.__file__}")
    # Every path is relative to the working directory, so that no file holds an absolute one.
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ.update(TICRL_CACHE=f"{directory}/scratch/cache", TICRL_FLOAT32="1")
        RUNS.mkdir()
        write_pages()
        write_pretrained_models()
        write_random_policies()
        Path("expected.json").write_text(json.dumps(record_expected()) + "\n")
        shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
        shutil.copytree(".", OUTPUT_DIRECTORY, ignore=shutil.ignore_patterns("scratch"))


if __name__ == "__main__":
    main()
