"""Usage: python -m experiments NAME... --final DATA --tuning DATA --transfer DATA"""

from pathlib import Path

import cyclopts

from experiments.definitions import EXPERIMENTS
from experiments.runner import run_variant, save_results
from experiments.tables import update_results_pages
from ticrl.runtime.session import ray_session


def main(
    *names: str,
    final: str = "../shared/data/rvl-cdip-final.csv",
    tuning: str = "../shared/data/rvl-cdip-tuning.csv",
    transfer: str = "../shared/data/receipts",
    out: Path = Path("runs/experiments"),
    schedules: str | None = None,
    seeds: int | None = None,
    config: str | None = None,
    model: str | None = None,
    address: str | None = None,
) -> None:
    """Run the experiments `names`, then regenerate the tables in the docs from the CSVs."""
    if unknown := set(names) - EXPERIMENTS.keys():
        raise SystemExit(
            f"Unknown experiment {min(unknown)!r}. Choose from: {', '.join(EXPERIMENTS)}."
        )
    datasets = {"final": final, "tuning": tuning, "transfer": transfer}
    flags = {"seeds": seeds, "config": config, "model": model, "address": address}
    flags["schedules"] = schedules and schedules.split(",")
    overrides = {name: value for name, value in flags.items() if value}
    for name in names:
        with ray_session(address):
            results = [
                run_variant(variant, datasets, out / name, overrides)
                for variant in EXPERIMENTS[name]
            ]
        save_results(name, results)
    update_results_pages()


if __name__ == "__main__":
    cyclopts.run(main)
