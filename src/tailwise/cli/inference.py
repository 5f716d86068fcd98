"""The commands that use a trained model."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import tailwise
from tailwise.cli import options, render
from tailwise.cli.flags import with_flags
from tailwise.cli.terminal import open_terminal
from tailwise.common.errors import ConfigError
from tailwise.common.outputs import OutputFile, check_suffix
from tailwise.data.readers.options import ReadOptions

if TYPE_CHECKING:
    from tailwise.inference.predictions import Prediction

app = typer.Typer()


@app.command("evaluate")
@with_flags(ReadOptions)
def evaluate_model(
    model: options.Model,
    data: options.Data,
    flags: dict[str, Any],
    split: Annotated[
        str | None, Option(help="val or test, by default the last; train gives the training fit.")
    ] = None,
    against: Annotated[
        Path | None,
        Option(metavar="MODEL", help="Compare with this model, on the images new to both."),
    ] = None,
    prior: options.Prior = None,
    coverage: options.Coverage = None,
    min_confidence: options.MinConfidence = None,
    min_recall: options.MinRecall = None,
    unknown_rate: options.UnknownRate = None,
    out: Annotated[
        Path | None,
        Option(help="The report's directory or .html file; by default in MODEL/evaluations."),
    ] = None,
    overwrite: options.Overwrite = False,
    report: Annotated[bool, Option(help="Write report.html.")] = True,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    as_json: options.Json = False,
) -> None:
    """Score a model on DATA's test split, or on all of DATA if it has no splits."""
    import numpy as np

    from tailwise.data.audit import summarize_problems
    from tailwise.report.findings import build_verdict
    from tailwise.storage.model_format import EVALUATIONS_DIRECTORY, REPORT_FILE
    from tailwise.workflows.reporting import create_report_output

    with open_terminal(as_json) as terminal:
        # An ONNX file has no directory to hold a report.
        report = report and not terminal.stdout.quiet and (out is not None or model.is_dir())
        if out and out.suffix.lower() != ".html":
            out /= REPORT_FILE
        if out and report:
            create_report_output(out, overwrite).check()
        predictor = tailwise.load(model, device=device)
        evaluation = predictor.evaluate(
            data,
            split=split,
            against=tailwise.load(against, device=device) if against else None,
            prior=prior,
            coverage=coverage,
            min_confidence=min_confidence,
            min_recall=min_recall,
            unknown_rate=unknown_rate,
            precision=precision,
            progress=terminal,
            **flags,
        )
        for paragraph in summarize_problems(evaluation.problems):
            terminal.note(paragraph)
        result = evaluation.to_dict()
        if report:
            name = options.build_directory_name(data, evaluation.split)
            path = out or model / EVALUATIONS_DIRECTORY / name / REPORT_FILE
            try:
                tailwise.write_report(predictor, evaluation, path, overwrite=overwrite)
                result["report"] = str(path)
                terminal.note(f"Report: {path}")
            except (OSError, ConfigError) as error:
                if out:
                    raise
                # A deployed model is often read-only, and the scores are still needed.
                terminal.note(f"No report was written ({error}). Name a path with --out.")
        verdict = build_verdict(evaluation, np.array(predictor.metadata.counts))
        terminal.print_result(result, lambda: render.print_metrics(terminal, result, verdict))
        if evaluation.against and not as_json:
            render.print_differences(terminal, evaluation.against)


@app.command("predict")
@with_flags(
    ReadOptions, exclude=("label_column", "split_column", "group_column", "group_pattern", "labels")
)
def predict_labels(
    model: options.Model,
    paths: Annotated[
        list[Path], Argument(metavar="PATH...", help="Image files, directories and manifests.")
    ],
    flags: dict[str, Any],
    out: Annotated[Path | None, Option(help="Write the predictions to this CSV file.")] = None,
    overwrite: options.Overwrite = False,
    top: Annotated[int | None, Option(metavar="K", help="Give the top K labels.")] = None,
    prior: options.Prior = None,
    coverage: options.Coverage = None,
    min_confidence: options.MinConfidence = None,
    min_recall: options.MinRecall = None,
    unknown_rate: options.UnknownRate = None,
    logits: Annotated[bool, Option("--logits", help="Add logits to --json and --out.")] = False,
    features: Annotated[
        bool, Option("--features", help="Add features to --json and --out.")
    ] = False,
    device: options.Device = "auto",
    precision: options.Precision = "fp32",
    as_json: options.Json = False,
) -> None:
    """Label image files and directories."""
    from tailwise.inference.predictions import PREDICTION_FILE_KIND

    with open_terminal(as_json) as terminal:
        check_suffix("--out", out, "a CSV", "labels.csv")
        if (logits or features) and not (out or as_json):
            raise ConfigError("--logits and --features need --json or --out FILE.csv.")
        if out:
            OutputFile(out, PREDICTION_FILE_KIND, overwrite).check([*paths, prior])
        stream = tailwise.load(model, device=device).stream_predictions(
            paths,
            prior=prior,
            top=top,
            coverage=coverage,
            min_confidence=min_confidence,
            min_recall=min_recall,
            unknown_rate=unknown_rate,
            logits=logits,
            features=features,
            precision=precision,
            progress=terminal,
            **flags,
        )
        points = stream.operating_points
        for paragraph in render.describe_operating_points(points):
            terminal.note(paragraph)
        entries: list[dict[str, Any]] = []
        failures: list[Prediction] = []
        row_count = unknown_count = 0

        def observe_rows() -> Iterator[Prediction]:
            nonlocal row_count, unknown_count
            for row in stream:
                row_count += 1
                unknown_count += bool(row.unknown)
                if row.error:
                    failures.append(row)
                if as_json:
                    entries.append(row.to_dict())
                yield row

        if out:
            replace(stream, rows=observe_rows()).to_csv(out, overwrite=overwrite)
        else:
            render.print_predictions(terminal, observe_rows())
        terminal.print_result(
            {"predictions": entries, "prior": stream.prior}
            | ({"operating_points": points} if points else {}),
            lambda: terminal.print(f"Wrote {row_count:,} rows to {out}.") if out else None,
        )
        if out and unknown_count:
            terminal.note(f"{unknown_count:,} of {row_count:,} images are flagged as unknown.")
        if failures:
            terminal.note(
                f"Error: {len(failures):,} of {row_count:,} files have no label. "
                f"The first, {failures[0].path}, {failures[0].error}."
            )
            raise typer.Exit(1)


@app.command("export")
def export_model(
    model: Annotated[Path, Argument(metavar="MODEL", help="A directory that `train` wrote.")],
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")],
    overwrite: options.Overwrite = False,
    prior: Annotated[
        str | None, Option(help="The class prior: uniform, train or FILE.csv.")
    ] = None,
    min_recall: options.MinRecall = None,
    unknown_rate: options.UnknownRate = None,
    int8: Annotated[
        bool, Option("--int8", help="Quantise, as far as each class keeps its recall.")
    ] = False,
    data: Annotated[
        str | None,
        Option("--data", metavar="DATA", help="Labelled images on which --int8 checks itself."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write one ONNX file from pixels to probabilities, and check it against predict."""
    from tailwise.exporters.int8 import read_int8_report

    with open_terminal(as_json) as terminal:
        check_suffix("--out", out, "an ONNX", "model.onnx")
        classifier = tailwise.Classifier.from_directory(model, device="cpu")
        difference = classifier.export(
            out,
            prior=prior,
            min_recall=min_recall,
            unknown_rate=unknown_rate,
            int8=int8,
            data=data,
            overwrite=overwrite,
            progress=terminal,
        )
        postprocessor = classifier.create_postprocessor(prior, min_recall=min_recall)
        points = postprocessor.describe_operating_points()
        for paragraph in render.describe_operating_points(points):
            terminal.note(paragraph)
        terminal.print_result(
            {"file": str(out), "max_difference": difference}
            | ({"operating_points": points} if points else {})
            | ({"int8": read_int8_report(out)} if int8 else {}),
            lambda: terminal.print(f"Wrote {out}. It agrees with predict to {difference:.1e}."),
        )
