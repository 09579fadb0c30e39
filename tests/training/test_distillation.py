import pickle
from dataclasses import replace

import numpy as np
import torch

from tests.samples import create_clusters
from tests.training.jobs import LABELS, create_inputs, create_job, run_job
from ticrl.data.label_noise import inject_label_noise
from ticrl.scoring.teacher import fit_teacher
from ticrl.storage.shards import ShardedArray
from ticrl.training.distillation import DistillationModel, TeacherTargets

EMBEDDINGS = create_clusters(150, std=0.3)[0]


def create_taught_job(labeled_count=90, **overrides):
    """Return a job whose first `labeled_count` training pages have 30% pair flips."""
    job = create_job("hold", **overrides)
    labels = LABELS.copy()
    rng = np.random.default_rng(0)
    labels[:labeled_count] = inject_label_noise(LABELS[:labeled_count], 0.3, 3, rng, "pair")
    ranking = job.ranking
    ranking = replace(
        ranking,
        inclusion_threshold=ranking.inclusion_threshold[:labeled_count],
        labels=labels[:labeled_count],
    )
    # Unlabeled pages follow all labeled ones, so here they take the place of the test split.
    rows = np.append(np.arange(labeled_count), np.arange(120, 150 if labeled_count < 90 else 120))
    job = replace(job, labels=labels[: 120 if labeled_count < 90 else 150], ranking=ranking)
    teacher = fit_teacher(
        {"probe": ShardedArray.from_array(EMBEDDINGS[:labeled_count])}, ranking.labels, 3
    )
    embeddings = {"probe": ShardedArray.from_array(EMBEDDINGS[rows])}
    targets = TeacherTargets.from_teacher(teacher, ranking.labels, embeddings, job.config)
    return job.with_teacher_targets(targets, rows)


def test_student_trains_on_every_page_with_corrected_labels():
    job = create_taught_job(epochs=10)
    np.testing.assert_array_equal(job.labels[:90], LABELS[:90])
    trainer = run_job(job)
    assert trainer.view_counts.min() > 0
    assert trainer.evaluate_val_split()[1] == 1


def test_zero_weights_give_the_given_labels_and_no_projection():
    job = create_taught_job(teacher_weight=0, distillation_weight=0)
    assert np.mean(job.labels[:90] != LABELS[:90]) == 0.3
    assert job.targets.embeddings.shape == (90, 0)
    assert job.ranking.label_noise == 0.2


def test_unlabeled_pages_are_trained_on_within_the_labeled_budget():
    job = create_taught_job(labeled_count=45)
    assert np.mean(job.labels[120:] == LABELS[120:]) > 0.85
    trainer = run_job(job)
    assert trainer.view_counts.sum() == 3 * 45 == job.budget.total_views
    assert trainer.view_counts[45:].min() > 0


def test_projection_learns_the_teacher_embeddings_and_is_not_part_of_the_model():
    job = create_taught_job(epochs=10)
    trainer = run_job(job)
    inputs = torch.tensor(trainer.task.train.inputs[:])
    model = DistillationModel(trainer.model, [inputs], job.targets.embeddings.shape[1])
    state = trainer.state_dict()["tensors"]["projection"]
    model.projection.load_state_dict({key: torch.tensor(value) for key, value in state.items()})
    similarity = torch.cosine_similarity(model(inputs)[1], torch.tensor(job.targets.embeddings))
    assert similarity.mean() > 0.6
    assert trainer.model.state_dict().keys() == run_job(create_job()).model.state_dict().keys()
    assert pickle.loads(pickle.dumps(trainer.model))(inputs).shape == (90, 3)


def test_resumed_distillation_matches_an_uninterrupted_run():
    job = create_taught_job()
    trainer = job.create_trainer(create_inputs(job))
    next(job.iter_rounds(trainer))
    resumed = job.create_trainer(create_inputs(job), trainer.state_dict())
    list(job.iter_rounds(resumed))
    assert resumed.history == run_job(job).history
