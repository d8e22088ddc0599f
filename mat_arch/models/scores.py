"""Scores of images, as a table of means and as CSV."""

import csv
import io
from pathlib import Path
from statistics import fmean

from mat_arch.files import atomic_write

Scores = list[tuple[str, dict[str, float]]]  # An image's name, and its value of each metric.


def means(scores: Scores) -> dict[str, float]:
    return {metric: fmean(values[metric] for _, values in scores) for metric in scores[0][1]}


def score_table(datasets: dict[str, Scores]) -> str:
    """A row for each dataset."""
    metrics = means(next(iter(datasets.values())))
    rows = [["Dataset", "Images", *(metric.upper() for metric in metrics)]]
    for name, scores in datasets.items():
        rows.append([name, str(len(scores)), *(f"{mean:.4f}" for mean in means(scores).values())])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)


def write_scores(path: Path, datasets: dict[str, Scores]) -> None:
    """A row for each image."""
    rows = [{"dataset": name, "image": image, **values} for name in datasets for image, values in datasets[name]]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    with atomic_write(path) as file:
        file.write(text.getvalue().encode(errors="surrogateescape"))
