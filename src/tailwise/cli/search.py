"""The `search` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import tailwise
from tailwise.cli import options
from tailwise.cli.flags import with_flags
from tailwise.cli.terminal import Terminal, open_terminal
from tailwise.common.outputs import OutputFile, check_suffix
from tailwise.data.readers.options import ReadOptions

if TYPE_CHECKING:
    from tailwise.workflows.search import SearchResult

app = typer.Typer()
_MAX_PRINTED_COUNT = 10


@app.command("search")
@with_flags(
    ReadOptions, exclude=("label_column", "split_column", "group_column", "group_pattern", "labels")
)
def search_pool(
    model: options.Model,
    paths: Annotated[
        list[Path], Argument(metavar="PATH...", help="Image files, directories and manifests.")
    ],
    flags: dict[str, Any],
    count: Annotated[int, Option(metavar="N", help="How many images to list.")] = 100,
    class_name: Annotated[
        str | None, Option("--class", metavar="NAME", help="List the likeliest of this class.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Write the candidates to this file.")
    ] = None,
    page: Annotated[
        Path | None,
        Option(
            metavar="FILE.html", help="The labelling page; by default beside --out, or search.html."
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    unknown_rate: options.UnknownRate = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    as_json: options.Json = False,
) -> None:
    """Find the unlabelled images most worth labelling, and write a page to label them on."""
    from tailwise.data.audit import summarize_problems
    from tailwise.data.readers.table_search import CANDIDATE_FILE_KIND
    from tailwise.workflows.search import PAGE_KIND, get_manifest_name, search

    with open_terminal(as_json) as terminal:
        check_suffix("--out", out, "a CSV", "candidates.csv")
        page = page or (out.with_suffix(".html") if out else Path("search.html"))
        check_suffix("--page", page, "an HTML", "search.html")
        if out:
            OutputFile(out, CANDIDATE_FILE_KIND, overwrite).check(paths)
        OutputFile(page, PAGE_KIND, overwrite).check()
        result = search(
            tailwise.load(model, device=device),
            paths,
            count=count,
            class_name=class_name,
            unknown_rate=unknown_rate,
            precision=precision,
            progress=terminal,
            **flags,
        )
        for paragraph in summarize_problems(result.problems):
            terminal.note(paragraph)
        if out:
            result.to_csv(out, overwrite=overwrite)
        result.write_page(page, overwrite=overwrite)
        terminal.print_result(
            {**result.to_dict(), "page": str(page)},
            lambda: _print_candidates(terminal, result, is_saved=out is not None),
        )
        if len(result.candidates) < count:
            terminal.note(
                f"Only {len(result.candidates):,} of the pool's {result.image_count:,} images are "
                "neither duplicates nor unknown. --unknown-rate 0 admits the unknown ones."
            )
        terminal.note(f"Label them in {page}, then train with --labels {get_manifest_name(page)}.")


def _print_candidates(terminal: Terminal, result: SearchResult, *, is_saved: bool) -> None:
    printed = result.candidates[: _MAX_PRINTED_COUNT if is_saved else None]
    for candidate in printed:
        terminal.print(f"{candidate.path}\t{candidate.label}\t{candidate.score:.3g}")
    if omitted_count := len(result.candidates) - len(printed):
        terminal.print(f"... and {omitted_count:,} more.")
    terminal.note(f"{result.unknown_count:,} of {result.image_count:,} images are unknown.")
    for cluster in result.clusters:
        terminal.note(f"Possible new class: {cluster.size:,} images, such as {cluster.paths[0]}.")
