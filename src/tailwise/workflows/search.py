"""`tailwise.search`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tailwise.common.cache import get_cache_byte_limit
from tailwise.common.errors import ConfigError, DataError
from tailwise.common.files import encode_csv
from tailwise.common.outputs import OutputFile
from tailwise.common.progress import SILENT, Progress
from tailwise.data.dataset import Problem
from tailwise.data.readers.groups import is_group_heading
from tailwise.data.readers.label_updates import is_stored_image
from tailwise.data.readers.options import ReadOptions
from tailwise.data.readers.table import Table, to_text
from tailwise.data.readers.table_search import CANDIDATE_FILE_KIND
from tailwise.data.readers.unlabelled import read_unlabelled_with_metadata
from tailwise.evaluation.unknown_clusters import MAX_CLUSTERED_COUNT, find_unknown_clusters
from tailwise.inference.backend import Backend
from tailwise.inference.onnx_backend import OnnxPredictor
from tailwise.inference.pool_search import ScannedPool
from tailwise.inference.predictor import Predictor
from tailwise.report import labelling
from tailwise.report.thumbnails import encode_thumbnail
from tailwise.workflows.class_option import find_class_index
from tailwise.workflows.model_loading import load

MAX_COUNT = 2000
PAGE_KIND = "labelling page"
_MAX_CLUSTER_COUNT, _EXAMPLE_COUNT = 8, 8


@dataclass(frozen=True)
class Candidate:
    """An image to label. ``label`` is the model's suggestion, or the requested class."""

    path: str
    label: str
    score: float
    index: int = field(repr=False)  # among the readable images of the pool

    def to_dict(self) -> dict[str, Any]:
        return {"path": self.path, "label": self.label, "score": self.score}


@dataclass(frozen=True)
class UnknownCluster:
    """Unknown images that resemble each other. ``paths`` are a few of the most central."""

    size: int  # estimated from a sample where very many images are unknown
    paths: list[str]
    indices: list[int] = field(repr=False)  # of those, among the readable images of the pool


@dataclass(frozen=True, kw_only=True)
class SearchResult:
    """The attributes without an underscore are the JSON keys of ``tailwise search``."""

    candidates: list[Candidate]  # best first
    clusters: list[UnknownCluster]  # largest first
    image_count: int  # readable images in the pool
    unknown_count: int
    problems: list[Problem]
    _pool: ScannedPool = field(repr=False)
    _group_columns: Table = field(repr=False)  # by row of the pool's source

    def to_dict(self) -> dict[str, Any]:
        return {
            "candidates": [candidate.to_dict() for candidate in self.candidates],
            "clusters": [{"size": item.size, "paths": item.paths} for item in self.clusters],
            "image_count": self.image_count,
            "unknown_count": self.unknown_count,
            "problems": [problem.to_dict() for problem in self.problems],
        }

    def to_csv(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the candidates to ``path``. ``overwrite`` replaces even an edited file."""
        rows = ((item.path, item.label, item.score) for item in self.candidates)
        output = OutputFile(Path(path), CANDIDATE_FILE_KIND, overwrite)
        output.write(encode_csv(["path", "label", "score"], rows))

    def write_page(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the labelling page to ``path``. ``overwrite`` replaces even an edited file."""
        sections = [
            labelling.LabellingSection(
                title="Images to label",
                description=f"{len(self.candidates):,} of {self.image_count:,} images, best first. "
                "Skip an image that belongs to no class.",
                items=self._build_items([item.index for item in self.candidates], self.candidates),
            )
        ]
        sections += [
            labelling.LabellingSection(
                title=f"Unknown images: cluster {number}",
                description=f"{cluster.size:,} images resemble each other but no known class. "
                "If these examples show a new class, name it. Otherwise leave them.",
                items=self._build_items(cluster.indices),
                is_cluster=True,
            )
            for number, cluster in enumerate(self.clusters, start=1)
        ]
        content = labelling.render_labelling_page(
            sections, self._pool.model.classes, get_manifest_name(Path(path))
        )
        OutputFile(Path(path), PAGE_KIND, overwrite).write(content)

    def _build_items(
        self, indices: Sequence[int], candidates: Sequence[Candidate] = ()
    ) -> list[labelling.LabellingItem]:
        """Only ``candidates`` get suggestions, since an unknown image fits no class."""
        pool, items = self._pool, []
        classes, samples = pool.model.classes, pool.model.training_samples
        neighbors: list[Any] = [()] * len(indices)
        if samples and indices:
            features = pool.compute_features(np.array(indices))
            neighbors = samples.find_neighbors(features, labelling.NEIGHBOR_COUNT)
        for position, index in enumerate(indices):
            if not is_stored_image(name := pool.images.name(index)):
                raise DataError(
                    f"The pool's {name} is no file, so a manifest cannot list it. Search image "
                    "files, or label the result's candidates in Python."
                )
            suggestions = {}
            if candidates:
                top = zip(
                    pool.summary.top_labels[index], pool.summary.probabilities[index], strict=True
                )
                suggestions = {classes[label]: float(probability) for label, probability in top}
                if pool.class_probabilities is not None:
                    label = candidates[position].label
                    suggestions = {label: float(pool.class_probabilities[index])} | suggestions
            row = int(pool.images.rows[index])
            items.append(
                labelling.LabellingItem(
                    path=os.path.abspath(name),  # noqa: PTH100  # the browser picks the manifest's directory
                    data_uri=encode_thumbnail(pool.images, index, labelling.THUMBNAIL_SIDE),
                    suggestions=dict(list(suggestions.items())[: labelling.SUGGESTION_COUNT]),
                    neighbors=neighbors[position],
                    group_ids={
                        column: to_text(cells[row])
                        for column, cells in self._group_columns.columns.items()
                    },
                )
            )
        return items


def search(
    model: str | Path | Predictor,
    images: Any,
    *,
    count: int = 100,
    class_name: str | None = None,
    unknown_rate: float | None = None,
    precision: str = "auto",
    progress: Progress = SILENT,
    **read_options: Any,
) -> SearchResult:
    """Find the unlabelled images that are most worth labelling.

    Args:
        model: A model, or a path that `tailwise.load` opens.
        images: The pool, as for `Predictor.predict`.
        count: The most candidates to return.
        class_name: Rank by the probability of this class instead.
        unknown_rate: The share of known images that count as unknown, and so are no candidates.
        precision: With the default, `train` and `search` share cached features.
        progress: Receives notes and progress.
        **read_options: Fields of `ReadOptions`, such as ``root`` and ``exclude``.
    """
    if not 1 <= count <= MAX_COUNT:
        raise ConfigError(
            f"--count must lie between 1 and {MAX_COUNT:,}, not {count}. To label more, retrain "
            "and search again, which also finds better images."
        )
    model = model if isinstance(model, Predictor) else load(model)
    class_index = None if class_name is None else find_class_index(class_name, model.classes)
    listed, metadata = read_unlabelled_with_metadata(images, ReadOptions(**read_options))
    listed = listed.with_pixel_format(model.metadata.pixel_format)
    if model.training_index is None:
        progress.note(
            "The model has no training index, so training images may be among the results."
        )
    if model.novelty_detector is None:
        progress.note("The model has no novelty score, so junk is not filtered. Train it again.")
    backend = _create_backend(model, precision, len(listed), progress)
    pool = ScannedPool.scan(model, backend, listed, class_index, unknown_rate, progress)
    indices, scores = pool.select_candidates(count)
    labels = (
        pool.summary.top_labels[indices, 0] if class_index is None else [class_index] * len(indices)
    )
    group_column = model.training_index and model.training_index.groups.read_options.get(
        "group_column"
    )
    named_column = metadata.find_column(group_column) if group_column else None
    other_columns = [n for n in metadata.columns if n != named_column and not is_group_heading(n)]
    largest = find_unknown_clusters(pool.summary)[:_MAX_CLUSTER_COUNT]
    clusters = [_describe_cluster(pool, members) for members in largest]
    return SearchResult(
        candidates=[
            Candidate(pool.images.name(index), model.classes[label], score, index)
            for index, label, score in zip(indices.tolist(), labels, scores.tolist(), strict=True)
        ],
        clusters=[cluster for cluster in clusters if cluster.paths],
        image_count=len(pool.images),
        unknown_count=int(pool.summary.is_unknown.sum()),
        problems=pool.problems,
        _pool=pool,
        _group_columns=metadata.drop_columns(other_columns),
    )


def get_manifest_name(page_path: Path) -> str:
    """The name under which the page at ``page_path`` saves its manifest."""
    return f"{page_path.stem}-labels.csv"


def _create_backend(
    model: Predictor, precision: str, image_count: int, progress: Progress
) -> Backend:
    """A backend that caches features even of a trained backbone, since a pool is searched often."""
    if isinstance(model, OnnxPredictor):
        return model.create_backend(precision, for_evaluation=False)
    from tailwise.training.device import create_device_context
    from tailwise.training.torch_backend import TorchBackend
    from tailwise.workflows.classifier import Classifier

    assert isinstance(model, Classifier)
    byte_count = image_count * (4 * model.network.feature_count + 20)
    if not (fits_in_cache := byte_count <= get_cache_byte_limit()):
        progress.note(
            f"The pool's features need {byte_count / 1e9:.1f} GB, so they are not cached. Raise "
            "TAILWISE_CACHE_GB to make a second search fast."
        )
    device_context = create_device_context(model.device, precision, alone=True)
    return TorchBackend(model.network, device_context, cache_features=fits_in_cache)


def _describe_cluster(pool: ScannedPool, members: np.ndarray) -> UnknownCluster:
    central = members[: 4 * _EXAMPLE_COUNT]
    indices = central[~pool.find_duplicates(central)][:_EXAMPLE_COUNT].tolist()
    sampling_factor = max(1, int(pool.summary.is_unknown.sum()) / MAX_CLUSTERED_COUNT)
    size = round(len(members) * sampling_factor)
    return UnknownCluster(size, list(map(pool.images.name, indices)), indices)
