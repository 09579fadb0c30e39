"""`ticrl cache`, with `fetch`, `list` and `clear`."""

from typing import Literal

from cyclopts import App

from ticrl.errors import escape_control_characters

app = App(name="cache")


@app.command(name="fetch")
def fetch_weights(
    *models: str,
    measurer: Literal["teacher", "probe", "paper"] | None = None,
    quality: Literal["best", "fast"] = "best",
) -> None:
    """Download the default pretrained weights, for offline use.

    Parameters
    ----------
    models
        The Hub names of additional models to download.
    measurer
        Also download the encoders of this difficulty scorer.
    quality
        `fast` omits the teacher's SigLIP encoder.
    """
    from ticrl.models.hub import DEFAULT_MODEL, resolve_model_directory
    from ticrl.scoring.config import ScorerConfig

    encoders = [
        config.model
        for name in ("teacher", measurer or "teacher")
        for config in ScorerConfig(name=name, quality=quality).get_encoder_configs()
    ]
    for name in dict.fromkeys([DEFAULT_MODEL, *encoders, *models]):
        print(escape_control_characters(f"{name}: {resolve_model_directory(name)}"))


@app.command(name="list")
def list_entries() -> None:
    """List the cache's entries and their sizes. They contain copies of your documents."""
    from rich.filesize import decimal

    from ticrl.storage.cache import get_cache_sizes

    sizes = get_cache_sizes()
    for location, size in sizes.items():
        print(f"{decimal(size):>10}  {escape_control_characters(location)}")
    if not sizes:
        print("The cache is empty.")


@app.command(name="clear")
def clear_entries() -> None:
    """Delete the cached pages and features. Pretrained weights are kept."""
    from rich.filesize import decimal

    from ticrl.storage.cache import clear_cache, get_cache_sizes

    total_size = sum(get_cache_sizes().values())
    clear_cache()
    print(f"Removed {decimal(total_size)}.")
