"""The results of `Predictor.predict`, as rows, JSON and CSV."""

import csv
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tailwise.common.errors import ConfigError
from tailwise.common.files import write_rows
from tailwise.common.notebook import MAX_ROW_COUNT, render_table
from tailwise.common.outputs import OutputFile

PREDICTION_FILE_KIND = "prediction file"


@dataclass(frozen=True)
class Prediction:
    """One image's result. Fields that were not requested are None."""

    path: str
    label: str | None = None
    probability: float | None = None
    top: dict[str, float] | None = None
    set: list[str] | None = None  # in descending order of probability
    novelty: float | None = None  # higher is less like the training images
    unknown: bool | None = None  # both are None for a model without a novelty detector
    review: bool | None = None  # unknown, or below the minimum confidence
    logits: np.ndarray | None = None  # (C,), after calibration and prior
    features: np.ndarray | None = None  # (D,)
    error: str | None = None  # why there is no label

    def to_dict(self) -> dict[str, Any]:
        entries = {
            key: value.tolist() if isinstance(value, np.ndarray) else value
            for key, value in vars(self).items()
            if value is not None or key in ("label", "probability", "novelty", "unknown")
        }
        if self.top:
            entries["top"] = [{"label": name, "probability": p} for name, p in self.top.items()]
        return entries


@dataclass(frozen=True)
class PredictionStream:
    """Predictions that are computed as they are consumed, once, in the order of the input."""

    rows: Iterator[Prediction]
    prior: dict[str, float]  # the class prior that they are made for
    operating_points: list[dict[str, Any]] = field(default_factory=list)  # for ``min_recall``

    def __iter__(self) -> Iterator[Prediction]:
        return self.rows

    def to_csv(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write one row for each image, in bounded memory.

        Args:
            path: The CSV file.
            overwrite: Replace a file that is not an unedited prediction file.
        """
        output = OutputFile(Path(path), PREDICTION_FILE_KIND, overwrite)
        options: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
        # The header depends on whether any image fails, so the rows are spooled first.
        with (
            output.open() as temporary_path,
            tempfile.TemporaryFile("w+", dir=temporary_path.parent, **options) as spool,
            temporary_path.open("w", **options) as file,
        ):
            header, error_column = ["path", "label", "probability"], []
            for row in self.rows:
                cells = _to_cells(row, list(self.prior))
                if row.error:
                    error_column = ["error"]
                else:
                    header = list(cells)
                write_rows(spool, [[row.error, *cells.values()]])
            spool.seek(0)
            write_rows(file, [[*header, *error_column]])
            writer = csv.writer(file)
            for error, *values in csv.reader(spool):
                padding = [""] * (len(header) - len(values))
                writer.writerow([*values, *padding, *[error][: len(error_column)]])


class Predictions(list[Prediction]):
    """In the order of the input, with the class ``prior`` that they were made for."""

    def __init__(
        self,
        rows: Iterable[Prediction],
        prior: dict[str, float],
        operating_points: Sequence[dict[str, Any]] = (),
    ) -> None:
        super().__init__(rows)
        self.prior, self.operating_points = prior, list(operating_points)

    def to_dict(self) -> dict[str, Any]:
        points = {"operating_points": self.operating_points} if self.operating_points else {}
        return {"predictions": [row.to_dict() for row in self], "prior": self.prior, **points}

    def to_csv(self, path: str | Path, *, overwrite: bool = False) -> None:
        """As `PredictionStream.to_csv`."""
        PredictionStream(iter(self), self.prior).to_csv(path, overwrite=overwrite)

    def to_columns(self) -> dict[str, list[Any]]:
        """The columns of `to_csv`, unescaped. Any data frame library's constructor takes them."""
        classes = list(self.prior)
        rows = [_to_cells(row, classes) for row in self]
        names = max(rows, key=len, default=("path", "label", "probability"))
        columns = {name: [cells.get(name) for cells in rows] for name in names}
        # Data frames cannot hold the surrogates of a file name that is not UTF-8.
        columns["path"] = [row.path.encode(errors="backslashreplace").decode() for row in self]
        if any(row.error for row in self):
            columns["error"] = [row.error for row in self]
        return columns

    def to_pandas(self) -> Any:
        """`to_columns` as a ``pandas.DataFrame``."""
        try:
            import pandas
        except ImportError:
            raise ConfigError("to_pandas needs pandas. Run `pip install pandas`.") from None
        return pandas.DataFrame(self.to_columns())

    def _repr_html_(self) -> str:
        rows = (replace(row, logits=None, features=None) for row in self[:MAX_ROW_COUNT])
        columns = Predictions(rows, self.prior).to_columns()
        cells = zip(*columns.values(), strict=True)
        return render_table(f"Predictions: {len(self):,}", list(columns), cells, len(self))


def _to_cells(row: Prediction, classes: Sequence[str]) -> dict[str, Any]:
    cells: dict[str, Any] = {"path": row.path, "label": row.label, "probability": row.probability}
    for rank, (name, probability) in enumerate(list((row.top or {}).items())[1:], start=2):
        cells |= {f"label_{rank}": name, f"probability_{rank}": probability}
    if row.set is not None:
        cells["set"] = "|".join(row.set)
    if row.review is not None:
        cells["review"] = row.review
    if row.novelty is not None:
        cells |= {"novelty": row.novelty, "unknown": row.unknown}
    if row.logits is not None:
        logits = zip(classes, row.logits.tolist(), strict=True)
        cells |= {f"logit_{name}": value for name, value in logits}
    if row.features is not None:
        cells |= {f"feature_{index}": value for index, value in enumerate(row.features.tolist())}
    return cells
