"""Time the teacher on synthetic embeddings of the default size, with 30% pair flips.

Usage: python -m benchmarks.teacher_scale [ROW_COUNT]

The rows repeat a few distinct embeddings, so the peak memory excludes the embeddings themselves,
which are memory-mapped in a real run.
"""

import resource
import sys
import time

import numpy as np

from ticrl.data.label_noise import inject_label_noise
from ticrl.scoring.teacher import fit_teacher
from ticrl.storage.shards import ShardedArray

_NUM_CLASSES, _DISTINCT_COUNT = 16, 16_000
_EMBEDDING_DIMS = (1024, 768, 768, 1536, 768)


def main(row_count: int) -> None:
    """Print the time, the peak memory and the accuracy of one teacher on `row_count` rows."""
    rng = np.random.default_rng(0)
    distinct_labels = np.arange(_DISTINCT_COUNT) % _NUM_CLASSES
    indices = np.arange(row_count) % _DISTINCT_COUNT
    embeddings = {}
    for name, dim in enumerate(_EMBEDDING_DIMS):
        centroids = 0.1 * rng.standard_normal((_NUM_CLASSES, dim), np.float32)
        block = centroids[distinct_labels] + rng.standard_normal((_DISTINCT_COUNT, dim), np.float32)
        embeddings[str(name)] = ShardedArray.from_array(block.astype("f2")).select_rows(indices)
    true_labels = distinct_labels[indices]
    labels = inject_label_noise(true_labels, 0.3, _NUM_CLASSES, rng, "pair")
    start_time = time.perf_counter()
    teacher = fit_teacher(embeddings, labels, _NUM_CLASSES)
    seconds = time.perf_counter() - start_time
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    accuracy = np.mean(teacher.posterior.argmax(1) == true_labels)
    print(f"{row_count:,} rows: {seconds:.0f} s, {peak_gigabytes:.1f} GB.")
    print(f"{teacher.describe_label_noise()} Correct labels afterwards: {accuracy:.1%}.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
