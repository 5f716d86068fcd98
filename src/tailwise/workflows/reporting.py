"""`tailwise.write_report`."""

from dataclasses import replace
from pathlib import Path

from tailwise.common.outputs import OutputFile
from tailwise.data.redaction import PathRedactor
from tailwise.evaluation.scoring import Evaluation
from tailwise.inference.predictor import Predictor
from tailwise.storage.model_format import EVALUATIONS_DIRECTORY


def write_report(
    model: Predictor, evaluation: Evaluation, path: str | Path, *, overwrite: bool = False
) -> None:
    """Write the HTML report of an evaluation, with paths relative to its data.

    Args:
        model: The model that was evaluated.
        evaluation: What its ``evaluate`` returned.
        path: The HTML file.
        overwrite: Replace a file that is not an unedited evaluation report.
    """
    from tailwise.report.page import ReportContent, render_report  # Matplotlib imports slowly

    evaluation = redact_evaluation(evaluation, PathRedactor(evaluation.data_directories))
    content = ReportContent(
        metadata=model.metadata, evaluation=evaluation, problems=evaluation.problems
    )
    create_report_output(Path(path), overwrite).write(render_report(content))


def create_report_output(path: Path, overwrite: bool) -> OutputFile:
    is_in_model_directory = path.parent.parent.name == EVALUATIONS_DIRECTORY
    return OutputFile(path, "evaluation report", overwrite, is_in_model_directory)


def redact_evaluation(evaluation: Evaluation, redactor: PathRedactor) -> Evaluation:
    scored = replace(evaluation.scored, images=redactor.redact_images(evaluation.scored.images))
    return replace(
        evaluation, scored=scored, problems=redactor.redact_problems(evaluation.problems)
    )
