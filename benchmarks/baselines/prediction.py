"""Classify images with a ResNet-18. Usage: python -m benchmarks.baselines.prediction DATA"""

import json
import sys
import time
from pathlib import Path

from benchmarks.baselines.data import compute_outputs
from benchmarks.baselines.models import IMAGE_SIZES, RESNET, create_model


def main(data: str) -> None:
    """Print each image's class index, then the elapsed time as JSON."""
    model, start_time = create_model(RESNET, num_classes=16), time.perf_counter()
    paths = list(map(str, Path(data).glob("*/*")))
    print(*compute_outputs(model, paths, IMAGE_SIZES[RESNET]).argmax(1).tolist(), sep="\n")
    print(json.dumps({"seconds": time.perf_counter() - start_time}))


if __name__ == "__main__":
    main(*sys.argv[1:])
