"""The label tables of the teacher experiments, derived from the public datasets."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd


@dataclass(frozen=True)
class Datasets:
    """Writes tables under `output_directory` that point to the pages under `root`."""

    root: Path
    output_directory: Path

    def get_location(self, name: str, seed: int) -> Path:
        """Return the DATA argument for the dataset `name`. `seed` samples a labeled subset."""
        if name == "tobacco-3482":
            return self.root / name
        table = self._read_rvl_cdip()
        is_test = table["split"] == "test"
        if name == "rvl-cdip-800":
            table = pd.concat([self._sample_pages(table[~is_test], 800, seed), table[is_test]])
        elif name == "rvl-cdip-600":
            table = pd.concat([self._sample_pages(table[~is_test], 600, seed), table[is_test]])
        elif name != "rvl-cdip":
            raise ValueError(f"Unknown dataset {name!r}.")
        path = self.output_directory / f"{name}-{seed}.csv"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            table.to_csv(path, index=False)
        return path

    def link_unlabeled_pages(self, name: str, seed: int, count: int) -> Path:
        """Return a directory with `count` training pages that the dataset `name` does not label."""
        directory = self.output_directory / f"{name}-{seed}-unlabeled"
        if not directory.exists():
            labeled_paths = pd.read_csv(self.get_location(name, seed))["path"]
            table = self._read_rvl_cdip()
            paths = table.loc[~table["path"].isin(labeled_paths), "path"]
            directory.mkdir()
            for index, path in enumerate(paths.sample(count, random_state=seed)):
                (directory / f"{index}.jpg").symlink_to(path)
        return directory

    def read_reviewed_labels(self) -> pd.Series:
        """Return Tobacco-3482's valid classes by path, without the pages that have none."""
        table = pd.read_csv(self.root / "tobacco-3482-reviewed.csv").dropna()
        table = table[table["reviewed_labels"] != "?"]
        paths = table["path"].str.removeprefix("tobacco-3482/")
        return table["reviewed_labels"].str.split("|").set_axis(paths)

    def _read_rvl_cdip(self) -> pd.DataFrame:
        table = pd.read_csv(self.root / "rvl-cdip-final.csv")
        table["path"] = [str(self.root / path) for path in table["path"]]
        test_files = sorted((self.root / "rvl-cdip-test").glob("*/*"))
        rows = [(str(file), file.parent.name, "test") for file in test_files]
        return pd.concat([table, pd.DataFrame(rows, columns=table.columns)], ignore_index=True)

    @staticmethod
    def _sample_pages(table: pd.DataFrame, count: int, seed: int) -> pd.DataFrame:
        """Return `count` rows with equal classes, of which a fifth is the validation split."""
        shuffled = table.sample(frac=1, random_state=seed)
        ranks = shuffled.groupby("label").cumcount()
        sample = shuffled.loc[ranks.sort_values(kind="stable").index[:count]]
        return sample.assign(split=["train"] * (count - count // 5) + ["val"] * (count // 5))
