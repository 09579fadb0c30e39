"""The inputs that `run.json` records for each step.

The keys in this module are a file format. `RunDirectory.register_steps` compares only the keys that
the stored and the requested inputs share, so a renamed key would disable the comparison. Their
order also determines the digest in the default output directory's name. They are therefore listed
explicitly, and a config field that no longer matches its key raises `KeyError`.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.config_base import iter_dotted_items
from ticrl.curriculum.policy import Policy
from ticrl.data.dataset import Dataset
from ticrl.models.hub import hash_model_files
from ticrl.workflows.config import RunConfig, nest_settings

_TRAINING_KEYS = (
    "model",
    "epochs",
    "image_size",
    "learning_rate",
    "batch_size",
    "optimizer",
    "weight_decay",
    "head_factor",
    "max_gradient_norm",
    "ocr_language",
    "label_smoothing",
    "shift",
    "rounds",
    "epochs_per_round",
    "augmentation",
    "teacher_weight",
    "distillation_weight",
)
_SCORE_KEYS = ("seed", "label_noise", "label_noise_kind")
_MEASURER_KEYS = (
    "measurer.name",
    "measurer.mix",
    "measurer.weights",
    "measurer.draw",
    "measurer.concentration",
    "measurer.without",
    "measurer.class_shares",
    "measurer.backbone",
    "measurer.loss_backbone",
    "measurer.image_size",
    "measurer.quality",
)
# These only determine `measurer.weights`, so the pinned measurer omits them.
_WEIGHT_SAMPLING_KEYS = ("measurer.draw", "measurer.concentration")
_AGENT_KEYS = (
    "agent.cycles",
    "agent.parallel_cycles",
    "agent.control.state",
    "agent.control.max_step",
    "agent.control.start",
    "agent.control.actions",
    "agent.max_pages",
    "agent.label_noises",
    "agent.patience",
    "agent.selection",
    "agent.validation_cycles",
    "agent.candidates",
    "agent.gamma",
    "agent.tau",
    "agent.actor_learning_rate",
    "agent.critic_learning_rate",
    "agent.action_penalty",
    "agent.hidden",
    "agent.batch_size",
    "agent.replay_size",
    "agent.updates_per_round",
    *(f"learner.{key}" for key in _TRAINING_KEYS),
    "reward.schedule",
    "reward.weight",
    "reward.cost",
    "noise.theta",
    "noise.sigma",
    "noise.target",
    "noise.target_clip",
)
_FIT_KEYS = (
    *(f"classifier.{key}" for key in _TRAINING_KEYS),
    "schedule",
    "pacing.start",
    "pacing.ramp",
    "pacing.margin",
    "pacing.share",
    "deliver",
)
RECORDED_SETTINGS = (*_SCORE_KEYS, *_MEASURER_KEYS, *_AGENT_KEYS, *_FIT_KEYS)
"""Every setting of `RunConfig`. A new setting must be added to the keys of its step."""


# The settings whose default was different in format 1, where some of them did not exist.
_FORMAT_1_DEFAULTS = {
    "measurer.name": "probe",
    "classifier.augmentation": 0.0,
    "learner.augmentation": 0.0,
}


def get_stored_defaults(steps: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Return the defaults that continue the run with the recorded `steps` as it began."""
    is_format_1 = "data" in steps and steps["data"].get("split_version", 1) == 1
    return dict(_FORMAT_1_DEFAULTS) if is_format_1 else {}


def build_data_inputs(dataset: Dataset) -> dict[str, dict[str, Any]]:
    """Return the `data` step: a digest of each page's path, label, split and content."""
    table = dataset.table.assign(key=dataset.keys)
    if dataset.trusted.any():
        # A confirmed label changes the teacher, but not the table.
        table = table.assign(trusted=dataset.trusted, original_label=dataset.original_labels)
    row_hashes = pd.util.hash_pandas_object(table)
    digest = hashlib.sha256(row_hashes.to_numpy().tobytes()).hexdigest()[:16]
    inputs = {"pages": digest, "split_version": dataset.split_version}
    if dataset.corrections is not None:
        inputs["corrected_pages"] = int(dataset.trusted.sum())
    return {"data": inputs}


def build_score_inputs(dataset: Dataset, config: RunConfig) -> dict[str, dict[str, Any]]:
    """Return the `data` and `score` steps."""
    inputs = _select_settings(config, _SCORE_KEYS)
    inputs["backbone_weights"] = [
        hash_model_files(encoder.model) for encoder in config.measurer.get_encoder_configs()
    ]
    inputs["measurer"] = get_pinned_measurer(config)
    return build_data_inputs(dataset) | {"score": inputs}


def build_agent_inputs(config: RunConfig) -> dict[str, dict[str, Any]]:
    """Return the `agent` step."""
    return {"agent": _select_settings(config, _AGENT_KEYS)}


def build_fit_inputs(
    config: RunConfig,
    policy: Policy | None,
    unlabeled_keys: NDArray[np.object_] | None = None,
    init_digest: str | None = None,
) -> dict[str, dict[str, Any]]:
    """Return the `fit` step. `policy` is None while the run has not trained it yet.

    `init_digest` identifies the model file whose weights replace the pretrained ones.
    """
    inputs = _select_settings(config, _FIT_KEYS)
    if init_digest:
        inputs["init"] = init_digest
    elif config.classifier.pretrained:
        inputs["pretrained_weights"] = hash_model_files(config.classifier.model)
    unlabeled_digest = hashlib.sha256(
        "".join(() if unlabeled_keys is None else unlabeled_keys).encode()
    )
    inputs["unlabeled"] = None if unlabeled_keys is None else unlabeled_digest.hexdigest()[:16]
    if policy:
        inputs["policy"] = policy.digest
    return {"fit": inputs}


def build_sweep_inputs(spec_json: str, config: RunConfig) -> dict[str, dict[str, Any]]:
    """Return the `sweep` step, from the serialized spec and the settings that all trials share."""
    return {"sweep": {"spec": spec_json, "settings": _select_settings(config, RECORDED_SETTINGS)}}


def get_pinned_measurer(config: RunConfig) -> dict[str, Any]:
    """Return the `measurer` settings with explicit `weights` and `mix`, independent of the seed."""
    scorer = config.measurer
    keys = [key for key in _MEASURER_KEYS if key not in _WEIGHT_SAMPLING_KEYS]
    settings: Mapping[str, Any] = _select_settings(config, keys)["measurer"]
    weights = scorer.weights or scorer.get_feature_weights(config.seed).tolist()
    return {**settings, "weights": list(weights), "mix": scorer.get_loss_weight()}


def _select_settings(config: RunConfig, keys: Iterable[str]) -> dict[str, Any]:
    """Return the settings `keys` of `config` as nested dicts, in the order of `keys`."""
    settings = dict(iter_dotted_items(config.model_dump()))
    return nest_settings({key: settings[key] for key in keys})
