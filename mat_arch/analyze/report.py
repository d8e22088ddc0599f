"""`Report`, the table and figure that every analysis returns, and helpers for drawing the figure."""

from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from mat_arch.errors import InputError
from mat_arch.utils.files import atomic_write
from mat_arch.utils.tables import Row, write_csv

FORMATS = (".png", ".pdf", ".svg")
PANEL = 1.9  # inches: three or four panels fill a page's width, with text of the page's size
# Publishers refuse the Type 3 fonts that are matplotlib's default.
STYLE: Any = {"font.size": 8, "axes.titlesize": 9, "pdf.fonttype": 42, "text.parse_math": False, "savefig.dpi": 200}


class Report(NamedTuple):
    rows: list[Row]
    draw: Callable[[Figure], None]

    def save(self, picture: Path) -> None:
        """Write the figure to `picture`, and the rows to a CSV file of the same name."""
        write_csv(picture.with_suffix(".csv"), self.rows)
        with rc_context(STYLE), atomic_write(picture) as file:
            figure = Figure(layout="compressed")
            self.draw(figure)
            figure.savefig(file, format=picture.suffix[1:].lower(), bbox_inches="tight")


def check_output(picture: Path, overwrite: bool) -> None:
    """Raise an error before the analysis runs if `Report.save` could not, or should not, write to `picture`."""
    if picture.suffix.lower() not in FORMATS or picture.is_dir():
        raise InputError(f"{picture}: not a picture's name. Give a file that ends in one of {', '.join(FORMATS)}.")
    for path in (picture, picture.with_suffix(".csv")):
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists. Choose another name, or give --overwrite.")
    picture.parent.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=picture.parent).close()


def add_panels(figure: Figure, count: int) -> Sequence[Axes]:
    """Add `count` axes for square images to `figure`, four to a row, and return them."""
    columns = min(count, 4)
    rows = -(-count // columns)
    figure.set_size_inches(PANEL * columns + 0.8, (PANEL + 0.9) * rows)
    return [figure.add_subplot(rows, columns, i + 1, xticks=[], yticks=[]) for i in range(count)]


def draw_box(axes: Axes, left: float, top: float, width: float, height: float, colour: str, **style: Any) -> None:
    """Draw a rectangle around the given pixels of the image on `axes`."""
    axes.add_patch(Rectangle((left - 0.5, top - 0.5), width, height, fill=False, edgecolor=colour, **style))
