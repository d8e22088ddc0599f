"""Scores of images, as a table of means and as CSV."""

from pathlib import Path
from statistics import fmean

from mat_arch.utils.tables import as_text, write_csv

Scores = list[tuple[str, dict[str, float]]]  # An image's name, and its value of each metric.


def means(scores: Scores) -> dict[str, float]:
    return {metric: fmean(values[metric] for _, values in scores) for metric in scores[0][1]}


def score_table(datasets: dict[str, Scores], heading: str = "Dataset") -> str:
    """Return a table with the mean scores of each dataset. `heading` is over their names."""
    rows = []
    for name, scores in datasets.items():
        cells = {metric.upper(): f"{mean:.4f}" for metric, mean in means(scores).items()}
        rows.append({heading: name, "Images": len(scores), **cells})
    return as_text(rows)


def write_scores(path: Path, datasets: dict[str, Scores]) -> None:
    """A row for each image."""
    rows = [{"dataset": name, "image": image, **values} for name in datasets for image, values in datasets[name]]
    write_csv(path, rows)
