"""Arguments and flags that several commands share, besides those of a configuration class."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tailwise.config.train_config import DEVICE_HELP, PRECISION_HELP, PROTOCOL_HELP

Data = Annotated[
    str,
    Argument(
        metavar="DATA",
        help="Class directories, a label file, parquet, a CIFAR archive, cifar10 or cifar100.",
    ),
]
Model = Annotated[
    Path,
    Argument(metavar="MODEL", help="A directory that `train` wrote, or an exported .onnx file."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace a file that is not tailwise's own unedited output.")
]
Protocol = Annotated[str | None, Option(help=PROTOCOL_HELP)]
Device = Annotated[str, Option(help=DEVICE_HELP)]
Precision = Annotated[str, Option(help=PRECISION_HELP)]
Prior = Annotated[
    str | None,
    Option(help="The class prior: uniform, train, FILE.csv, or auto to estimate it."),
]
Coverage = Annotated[
    float | None, Option(help="Give label sets that contain the true one at this rate, like 0.9.")
]
MinConfidence = Annotated[
    float | None, Option(help="Mark images whose label is less probable than this for review.")
]
MinRecall = Annotated[
    list[str] | None,
    Option(
        metavar="CLASS[,CLASS...]=RATE",
        help="Label so that this class, or any of these, is found at this rate. Repeatable.",
    ),
]
UnknownRate = Annotated[
    float | None, Option(help="The share of known images to flag as unknown; by default 0.02.")
]


def build_directory_name(data: str, suffix: str) -> str:
    return re.sub(r"[^\w.-]+", "-", f"{Path(data).resolve().stem}-{suffix}")
