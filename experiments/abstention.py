"""Which pages each model kind withholds: RVL-CDIP's test pages, against receipts as foreign pages.

Usage: python -m experiments.abstention [--data DIRECTORY]

The student is a `cnn-small` with 8 epochs of standard training. It is saved, and the embeddings are
cached, so the script resumes. There is no orientation correction.
"""

from pathlib import Path

import cyclopts
import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from ticrl.curriculum.base import DifficultyRanking
from ticrl.curriculum.schedules import PacedSchedule
from ticrl.data.dataset import Dataset, load_dataset
from ticrl.errors import InputError
from ticrl.inference.cascade import Cascade, TeacherModel
from ticrl.inference.model_file import load_model
from ticrl.inference.novelty import NoveltyDetector
from ticrl.inference.precision_control import HeldOutPredictions
from ticrl.inference.safeguards import find_blank_pages
from ticrl.models.device import configure_malloc
from ticrl.scoring.config import ScorerConfig
from ticrl.scoring.embeddings import extract_features_local
from ticrl.scoring.feature_cache import load_or_extract_features
from ticrl.scoring.teacher import fit_teacher
from ticrl.training.classifier import Classifier
from ticrl.training.config import TrainingConfig
from ticrl.training.data import ArrayDataset, ClassificationTask, ResizedImages
from ticrl.training.evaluation import compute_logits
from ticrl.training.trainer import Trainer


def main(
    *, data: Path = Path("../shared/data"), out: Path = Path("runs/experiments/abstention")
) -> None:
    """Print the figures of docs/prediction.md."""
    configure_malloc()
    dataset, receipts = load_dataset(data / "rvl-cdip-final.csv"), load_dataset(data / "receipts")
    train, val, test = map(dataset.get_split_indices, ("train", "val", "test"))
    subsets = {
        "train": (dataset, train),
        "val": (dataset, val),
        "fit": (dataset, np.union1d(train, val)),
        "test": (dataset, test),
        "foreign": (receipts, receipts.get_split_indices("val")[::2]),
    }
    images = {name: each.pixels.select_rows(rows) for name, (each, rows) in subsets.items()}
    configs = ScorerConfig().get_encoder_configs()
    embeddings = {
        name: load_or_extract_features(
            each.keys[rows], images[name], configs, extract_features_local
        ).embeddings
        for name, (each, rows) in subsets.items()
    }
    train_teacher, teacher = (
        fit_teacher(embeddings[name], dataset.labels[subsets[name][1]], len(dataset.classes))
        for name in ("train", "fit")
    )
    logits = {name: teacher.compute_logits(embeddings[name]) for name in ("test", "foreign")}
    logits["val"] = train_teacher.compute_logits(embeddings["val"])
    logits["val"] *= teacher.logit_scale / train_teacher.logit_scale
    teacher_model = TeacherModel([], teacher.probe)
    blocks = {
        name: [columns[key][:].astype(np.float32) for key in teacher_model.novelty_embedding_names]
        for name, columns in embeddings.items()
    }
    detector = NoveltyDetector.fit(
        [block[::2] for block in blocks["train"]], np.hstack(blocks["val"]), 0.02
    )
    is_blank = find_blank_pages(images["test"][:])
    print(f"{len(test)} test pages, {is_blank.sum()} blank. {len(images['foreign'])} receipts.")
    student = None
    for kind in ("probe", "cascade"):
        if kind == "cascade":
            student = load_or_train_student(dataset, out / "student.safetensors")
        cascade = Cascade.calibrate(
            dataset.classes,
            teacher_model,
            student,
            color=False,
            val_images=images["val"],
            val_teacher_logits=logits["val"],
            val_labels=dataset.labels[val],
        )
        outputs = {}
        for name in logits:
            probabilities, is_gated = cascade.predict_with_teacher_logits(
                images[name], logits[name]
            )
            outputs[name] = (
                probabilities,
                detector.compute_scores(np.hstack(blocks[name])) * is_gated,
            )
            print(f"{kind}: {is_gated.mean():.1%} of the {name} pages are gated")
        _print_figures(kind, dataset, outputs, is_blank)

    results = {name: student.predict_with_features(images[name]) for name in logits}
    _, train_features = student.predict_with_features(dataset.pixels[train[::3]])
    detector = NoveltyDetector.fit([train_features], results["val"][1], 0.02)
    outputs = {name: (p, detector.compute_scores(x)) for name, (p, x) in results.items()}
    _print_figures("student", dataset, outputs, is_blank)


def load_or_train_student(dataset: Dataset, path: Path) -> Classifier:
    """Load the student at `path`, after training it if that file is missing."""
    if not path.exists():
        config = TrainingConfig(model="cnn-small", epochs=8).resolve()
        train, val = (
            ArrayDataset(
                ResizedImages(dataset.pixels.select_rows(rows), config.image_size).load_all(),
                dataset.labels[rows],
            )
            for rows in map(dataset.get_split_indices, ("train", "val"))
        )
        trainer = Trainer(ClassificationTask(train, val, len(dataset.classes)), config, seed=0)
        ranking = DifficultyRanking(np.zeros(len(train)), train.labels)
        list(trainer.iter_rounds(PacedSchedule(ranking, lambda _: 1.0)))
        student = Classifier.from_validation_logits(
            trainer.model,
            trainer.architecture,
            dataset.classes,
            config.image_size,
            compute_logits(trainer.model, val.inputs),
            val.labels,
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(student.to_bytes())
    return load_model(path)


def _print_figures(
    kind: str,
    dataset: Dataset,
    outputs: dict[str, tuple[NDArray[np.floating], NDArray[np.floating]]],
    is_blank: NDArray[np.bool_],
) -> None:
    """`outputs` has the probabilities and the novelty scores of each subset."""
    (probabilities, scores), (foreign_probabilities, foreign_scores) = (
        outputs["test"],
        outputs["foreign"],
    )
    val_labels, labels = (dataset.labels[dataset.get_split_indices(s)] for s in ("val", "test"))
    is_foreign = np.repeat([False, True], [len(scores), len(foreign_scores)])
    auroc = roc_auc_score(is_foreign, np.append(scores, foreign_scores))
    baseline = roc_auc_score(is_foreign, -np.vstack([probabilities, foreign_probabilities]).max(1))
    is_withheld, test = (
        (scores > 1) | is_blank,
        HeldOutPredictions.from_probabilities(probabilities, labels),
    )
    print(
        f"{kind}: accuracy {test.is_correct.mean():.1%}, AUROC {auroc:.3f} (confidence "
        f"{baseline:.3f}), withheld {is_withheld.mean():.1%} of the test pages and "
        f"{np.mean(foreign_scores > 1):.0%} of the receipts"
    )
    is_known = outputs["val"][1] <= 1
    held_out = HeldOutPredictions.from_probabilities(
        outputs["val"][0][is_known], val_labels[is_known]
    )
    for precision in (0.9, 0.95, 0.98):
        try:
            threshold = held_out.choose_min_confidence(precision)
        except InputError as error:
            print(f"{kind}: {error}")
            continue
        is_answered = (test.confidences >= threshold) & ~is_withheld
        print(
            f"{kind}: target {precision}, coverage {is_answered.mean():.1%}, "
            f"precision {test.is_correct[is_answered].mean():.1%}"
        )


if __name__ == "__main__":
    cyclopts.run(main)
