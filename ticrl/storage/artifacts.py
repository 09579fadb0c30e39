"""The file names in an output directory, shared by their writers and readers."""

MANIFEST = "run.json"
RUN_MARKER = ".ticrl-run"
"""Marks an output directory, so that its files are not read as data."""
LOCK = ".lock"
LEASE_CLAIMS = ".leases"
"""At a URI, a directory with one file for each machine that holds or requests the lock."""
PARTIAL_SUFFIX = ".partial"
"""The suffix of a file whose atomic write has not completed."""
REPORT = "report.html"
TENSORBOARD = "tensorboard"

# Data loading and `audit`
SPLITS = "splits.csv"
SKIPPED = "skipped.csv"
FINDINGS = "findings.csv"
AUDIT = "audit.csv"
AUDIT_SUMMARY = "audit.json"
REVIEW = "review.html"

# `score`
SCORES = "scores.csv"
KEYS = "keys.csv"
SCORING = "scoring.json"

# `agent`
POLICY = "policy.safetensors"
AGENT_HISTORY = "agent.csv"
AGENT_CHECKPOINT = "agent.checkpoint"

# `fit`
MODEL = "model.safetensors"
HISTORY = "history.csv"
PAGES = "pages.csv"
RESULT = "result.json"
FIT_CHECKPOINT = "fit.checkpoint"
SEEN_PAGES = "seen_pages.csv"

# `fit --refit`
REFIT = "refit.json"
EVALUATED_RUN = "evaluated"
"""A directory with the model that was evaluated, which `MODEL` has replaced."""
REFIT_STATE = "refit"
"""A directory with the refit's `HISTORY` and `FIT_CHECKPOINT`."""

# `evaluate`, and `fit` for its test split. Both also write `PREDICTIONS`.
EVALUATION = "evaluation.json"

# `compare`
RESULTS = "results.csv"
CLASSES = "classes.csv"
OUTCOMES = "outcomes.json"

# `sweep`
TRIALS = "trials.csv"
FINALISTS = "finalists.csv"
BEST_CONFIG = "best.yaml"
SWEEP_STATE = "sweep-state"
SWEEP_INDEX = "index.json"
"""Inside `SWEEP_STATE`."""

# `predict --out`
PREDICTIONS = "predictions.csv"
PREDICT_STATE = "predict-state"
PREDICT_STARTED = "started"
"""Inside `PREDICT_STATE`."""
