"""`CurriculumSampler`: the curriculum as a sampler for the user's own training loop."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ticrl.curriculum.sampler_ranks import Ranks, get_process_group_ranks
from ticrl.curriculum.scheduler import Scheduler
from ticrl.curriculum.score_loading import PagePath, Scores, load_scores
from ticrl.curriculum.shuffling import ShuffledIndexStream
from ticrl.curriculum.soft_target_dataset import SoftTargetDataset, load_soft_target_dataset
from ticrl.errors import InputError

# The formats have the same keys, and differ only in the version of the shuffle.
_FORMAT_VERSIONS = (1, 2)
# Indices are converted to Python ints in chunks, so that a large round does not delay its start.
_CHUNK_SIZE = 4096


class CurriculumSampler:
    """Yields the indices of the rows of `dataset` that the scheduler's threshold selects.

    One iteration over the sampler is one round, of `views_per_round` indices (by default the number
    of scored rows) at any threshold. Call `step` after each round.

    `scores` is an output directory of `ticrl score`, or your own scores, where higher is harder: a
    number for each row, a mapping from paths, or a DataFrame with the columns `path,difficulty`.
    `labels` and `paths` have one value for each row, and are needed if the dataset lacks
    torchvision's attributes. `skip_unscored=True` excludes the rows that have no score.

    Pass either `rounds`, with an optional `policy` file and `label_noise`, or a `scheduler`.
    `ranks` defaults to torch's process group. Pass `shard=False` if another library splits each
    round between the ranks.

    `soft_targets=True` also loads the teacher's posteriors from the run, for `soft_targets` and
    `soft_target_dataset`. Their columns are the indices in `labels`. `classes` names each index,
    and is needed if `labels` are not integers, or if a class has no scored row.
    """

    def __init__(
        self,
        dataset: Sized,
        scores: Scores,
        *,
        rounds: int | None = None,
        policy: str | os.PathLike[str] | None = None,
        label_noise: float | None = None,
        scheduler: Scheduler | None = None,
        labels: ArrayLike | None = None,
        paths: Sequence[PagePath] | None = None,
        skip_unscored: bool = False,
        soft_targets: bool = False,
        classes: Sequence[str] | None = None,
        views_per_round: int | None = None,
        seed: int = 0,
        ranks: Ranks | None = None,
        shard: bool = True,
    ) -> None:
        self.dataset, self.shard = dataset, shard
        aligned = load_scores(dataset, scores, labels, paths, skip_unscored)
        self._ranking, self._scored_indices = aligned.ranking, aligned.indices
        if classes is not None and not soft_targets:
            raise InputError("classes= has no effect without soft_targets=True.")
        self._soft_target_dataset = (
            load_soft_target_dataset(dataset, aligned, classes) if soft_targets else None
        )
        if scheduler is None:
            if rounds is None:
                raise InputError("Pass rounds=, the number of iterations over the sampler.")
            if label_noise is None:
                # Soft targets correct the wrong labels, so no page has to be excluded for them.
                label_noise = 0.0 if soft_targets else self._ranking.label_noise
            scheduler = Scheduler.load(policy, rounds=rounds, label_noise=label_noise)
        elif (rounds, policy, label_noise) != (None, None, None):
            raise InputError("scheduler= cannot be combined with rounds=, policy= or label_noise=.")
        self._scheduler, self._explicit_ranks = scheduler, ranks
        size = len(self._scored_indices)
        views_per_round = size if views_per_round is None else views_per_round
        self._views_per_round = _validate_integer("views_per_round", views_per_round, minimum=1)
        self._stream = ShuffledIndexStream(size, _validate_integer("seed", seed, minimum=0))
        self._round_start: int | None = None
        self._world_size: int | None = None
        self._scores_digest = _hash_arrays(
            self._scored_indices, self._ranking.inclusion_threshold, self._ranking.labels
        )

    @property
    def threshold(self) -> float:
        """The threshold of the current round."""
        return self._scheduler.threshold

    @property
    def round(self) -> int:
        """The number of finished rounds."""
        return int(self._scheduler.state_dict()["round"])

    @property
    def round_in_progress(self) -> bool:
        """Whether an iteration has started since the last `step`."""
        return self._round_start is not None

    @property
    def has_soft_targets(self) -> bool:
        """Whether the sampler was created with `soft_targets=True`."""
        return self._soft_target_dataset is not None

    @property
    def soft_target_dataset(self) -> SoftTargetDataset:
        """A view of `dataset` that adds the soft targets to each sample."""
        if self._soft_target_dataset is None:
            raise InputError("The sampler has no soft targets. Create it with soft_targets=True.")
        return self._soft_target_dataset

    @property
    def soft_targets(self) -> NDArray[np.float32]:
        """P(true class), of shape [len(dataset), num_classes]. Rows without a score are zero."""
        return self.soft_target_dataset.probabilities

    def selected(self) -> NDArray[np.intp]:
        """Return the dataset indices that the current threshold selects."""
        return self._scored_indices[self._ranking.select_by_threshold(self.threshold).mask]

    def __len__(self) -> int:
        world_size = self._get_ranks().count
        if self._world_size not in (None, world_size):
            raise InputError(
                f"The world size changed from {self._world_size} to {world_size} after the "
                "sampler's length was read. Initialize the process group before using the sampler."
            )
        self._world_size = world_size
        return -(-self._views_per_round // world_size) if self.shard else self._views_per_round

    def __iter__(self) -> Iterator[int]:
        # This must be a generator, because DataLoader creates iterators that it never consumes.
        indices = self._draw_round_indices()
        for start in range(0, len(indices), _CHUNK_SIZE):
            for index in indices[start : start + _CHUNK_SIZE].tolist():
                if self._round_start is None:
                    raise InputError(
                        "step() was called during an iteration, whose indices are already drawn. "
                        "Call it between iterations, and shorten those with views_per_round=."
                    )
                yield index

    def step(
        self, *, train_loss: float, val_loss: float, train_accuracy: float, val_accuracy: float
    ) -> float:
        """End a round, and return the next threshold. This never blocks on another rank."""
        threshold = self._scheduler.step(
            train_loss=train_loss,
            val_loss=val_loss,
            train_accuracy=train_accuracy,
            val_accuracy=val_accuracy,
        )
        self._round_start = None
        return threshold

    def rewind(self) -> None:
        """Restart the unfinished round, for a loop that skips the batches it has trained on."""
        if self._round_start is not None:
            self._stream.position = self._round_start

    def state_dict(self) -> dict[str, Any]:
        """Return the state as JSON values. It does not depend on the world size."""
        return {
            "format_version": self._stream.version,
            "scores": self._scores_digest,
            "scheduler": self._scheduler.state_dict(),
            "seed": self._stream.seed,
            "position": self._stream.position,
            "round_start": self._round_start,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the result of `state_dict`, including its seed."""
        if (version := state.get("format_version")) not in _FORMAT_VERSIONS:
            raise InputError(
                f"Not a supported CurriculumSampler state: format_version is {version!r}, "
                f"expected one of {_FORMAT_VERSIONS}."
            )
        if state["scores"] != self._scores_digest:
            raise InputError("The sampler's state was saved with other scores, labels or rows.")
        self._scheduler.load_state_dict(state["scheduler"])
        if (state["seed"], version) != (self._stream.seed, self._stream.version):
            size = len(self._scored_indices)
            self._stream = ShuffledIndexStream(size, state["seed"], version=version)
        self._stream.position, self._round_start = state["position"], state["round_start"]

    def _get_ranks(self) -> Ranks:
        return self._explicit_ranks or get_process_group_ranks()

    def _draw_round_indices(self) -> NDArray[np.intp]:
        ranks, length = self._get_ranks(), len(self)
        if ranks.count > 1:
            self._synchronize_ranks(ranks, length)
        self._round_start = self._stream.position
        mask = self._ranking.select_by_threshold(self.threshold).mask
        rank, world_size = (ranks.rank, ranks.count) if self.shard else (0, 1)
        indices = self._stream.take_indices(mask, length * world_size)[rank::world_size]
        all_scored = len(self._scored_indices) == len(self.dataset)
        return indices if all_scored else self._scored_indices[indices]

    def _synchronize_ranks(self, ranks: Ranks, length: int) -> None:
        """Load the state of the lowest rank among those with the most progress.

        `step` cannot do this: every rank trains, but often only one validates or resumes.
        """
        states = ranks.gather(self.state_dict() | {"length": length})
        if len({(state["scores"], state["length"]) for state in states}) > 1:
            raise InputError("The ranks have different scores, labels, rows or views_per_round.")
        self.load_state_dict(
            max(states, key=lambda state: (state["scheduler"]["round"], state["position"]))
        )


def _validate_integer(name: str, value: int, minimum: int) -> int:
    if not isinstance(value, int | np.integer) or value < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, got {value!r}.")
    return int(value)


def _hash_arrays(*arrays: NDArray[Any]) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]
