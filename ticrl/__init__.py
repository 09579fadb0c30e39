"""Train classifiers of scanned documents on a learned curriculum."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ticrl.curriculum.sampler import CurriculumSampler as CurriculumSampler
    from ticrl.curriculum.scheduler import Scheduler as Scheduler
    from ticrl.data.decoders.factory import read_pages as read_pages
    from ticrl.errors import InputError as InputError
    from ticrl.inference.predictor import Predictor as Predictor
    from ticrl.workflows.audit import audit as audit
    from ticrl.workflows.compare import compare as compare
    from ticrl.workflows.deploy import deploy as deploy
    from ticrl.workflows.evaluate import evaluate as evaluate
    from ticrl.workflows.export import export as export
    from ticrl.workflows.fit import fit as fit
    from ticrl.workflows.predict import predict as predict
    from ticrl.workflows.run import run as run
    from ticrl.workflows.score import score as score
    from ticrl.workflows.sweep import sweep as sweep
    from ticrl.workflows.train_agent import train_agent as train_agent

# Public name -> defining module. Imported on first access, so that `import ticrl` imports neither
# torch nor Ray.
_LAZY_IMPORTS = {
    "CurriculumSampler": "ticrl.curriculum.sampler",
    "InputError": "ticrl.errors",
    "Predictor": "ticrl.inference.predictor",
    "Scheduler": "ticrl.curriculum.scheduler",
    "audit": "ticrl.workflows.audit",
    "compare": "ticrl.workflows.compare",
    "deploy": "ticrl.workflows.deploy",
    "evaluate": "ticrl.workflows.evaluate",
    "export": "ticrl.workflows.export",
    "fit": "ticrl.workflows.fit",
    "predict": "ticrl.workflows.predict",
    "read_pages": "ticrl.data.decoders.factory",
    "run": "ticrl.workflows.run",
    "score": "ticrl.workflows.score",
    "sweep": "ticrl.workflows.sweep",
    "train_agent": "ticrl.workflows.train_agent",
}
__all__ = list(_LAZY_IMPORTS)


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'ticrl' has no attribute {name!r}")
    return getattr(import_module(_LAZY_IMPORTS[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_IMPORTS})
