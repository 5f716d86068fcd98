"""The steps of a training run, in order."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tailwise.common.cache import compute_digest
from tailwise.common.errors import ConfigError
from tailwise.common.outputs import OutputFile
from tailwise.common.progress import Progress
from tailwise.config import Recipe
from tailwise.config.plan import Plan
from tailwise.config.serialization import to_table
from tailwise.config.train_config import TrainConfig
from tailwise.data.dataset import DatasetSplits, Problem
from tailwise.data.decoded_images import DecodedImages, decode_dataset
from tailwise.data.duplicates import find_duplicate_groups
from tailwise.data.fingerprint import describe_data
from tailwise.data.imbalance import DRAW_SEED
from tailwise.data.splits import compute_group_ids
from tailwise.evaluation.diagnostics import Diagnostics
from tailwise.evaluation.intervals import count_groups
from tailwise.evaluation.scoring import Evaluation
from tailwise.models.factory import create_network
from tailwise.models.weight_files import compute_weights_digest
from tailwise.storage.model_format import (
    HISTORY_FILE,
    REPORT_FILE,
    TRAINING_INDEX_FILE,
    TRAINING_SAMPLES_FILE,
)
from tailwise.storage.training_index import TrainingIndex
from tailwise.storage.training_samples import TrainingSamples
from tailwise.training.device import DeviceContext
from tailwise.training.registry import check_components
from tailwise.training.seeds import seeded
from tailwise.workflows.classifier import Classifier
from tailwise.workflows.continuation import Continuation
from tailwise.workflows.data_loading import (
    apply_imbalance,
    check_trainable,
    create_redactor,
)
from tailwise.workflows.distillation.transfer_set import Distillation
from tailwise.workflows.fitting import TrainingContext, compute_features, fit_model
from tailwise.workflows.fitting.novelty import embed_sample, fit_detector
from tailwise.workflows.planning import Candidate, resolve_plan
from tailwise.workflows.recipe_selection import describe_recipe, select_recipe
from tailwise.workflows.records import RunResult, build_records, decode_history
from tailwise.workflows.run_calibration import build_classifier
from tailwise.workflows.run_directory import RunDirectory
from tailwise.workflows.run_scoring import (
    evaluate_final_split,
    evaluate_held_out,
    recompute_diagnostics,
)
from tailwise.workflows.suspected_labels import build_suspected_label_records
from tailwise.workflows.training_data import TrainingData

_SILENT_SEARCH_SIZE = 10_000  # up to this many images, the duplicate search takes seconds


@dataclass(kw_only=True)
class TrainingRun:
    """One run of ``config`` on ``dataset``, which is a result of `list_splits`."""

    dataset: DatasetSplits
    config: TrainConfig
    device_context: DeviceContext
    run_directory: RunDirectory
    log: Callable[[dict[str, Any]], None]
    progress: Progress
    distillation: Distillation | None = None
    continuation: Continuation | None = None
    _candidates: list[Candidate] = field(default_factory=list, init=False)

    def execute(self) -> Classifier:
        """Train, calibrate, score and save; or load the run if it has already finished."""
        config, distributed = self.config, self.device_context.distributed
        dataset = apply_imbalance(self.dataset, config.imbalance)
        if continuation := self.continuation:
            dataset = continuation.adapt_dataset(dataset)
        images = check_trainable(dataset)

        # A preset may need the pixels to choose its augmentation, so they are decoded once.
        decode = cache(lambda resize: TrainingData.decode(dataset, resize, self.progress))
        plan, base = Plan(), None
        if continuation:
            resize_config = continuation.parent.metadata.resize_config
            base = continuation.build_recipe(decode(resize_config).splits["train"])
        else:
            plan, self._candidates = resolve_plan(
                config, dataset, self.device_context, self.progress, self.run_directory
            )
        recipe = select_recipe(
            config, images, self.progress, lambda resize: decode(resize).splits["train"], plan, base
        )
        check_components(recipe, torch.from_numpy(images.counts))
        self.progress.note(describe_recipe(recipe, images.counts))
        with seeded(self.device_context.device, config.seed):
            network = (
                continuation.create_network(recipe, images)
                if continuation
                else create_network(recipe.network, len(images.classes), load_pretrained=True)
            )
        data = decode(recipe.network.resize_config)
        oracle = self._decode_oracle(data, recipe)
        identity = self._build_identity(data, recipe, oracle)
        if plan.key:
            identity["plan"] = to_table(plan)
        # The digest in the identity stands for the weights, whose path is private.
        recipe_table = to_table(replace(recipe, network=replace(recipe.network, weights=None)))
        distributed.check_consistent([recipe_table, identity, list(data.splits)])
        recorded = {"recipe": recipe_table, "candidates": self._candidates, **identity}
        if not self.run_directory.begin(recorded):
            return self._load_finished_run(data)
        sharing_key = compute_digest(json.dumps(identity), self.device_context.precision)
        context = TrainingContext(
            network=network,
            recipe=recipe,
            splits=data.splits,
            seed=config.seed,
            device_context=self.device_context,
            run_directory=self.run_directory,
            progress=self.progress,
            log=self.log,
            sharing=(Path(config.share_phases), sharing_key) if config.share_phases else None,
            oracle=oracle,
            has_parent=continuation is not None,
            repeat_counts=continuation.compute_repeat_counts(data.splits["train"])
            if continuation
            else None,
            deadline=config.deadline,
            distillation=self.distillation,
        )
        model = self._train_and_score(data, context, recipe_table, identity)
        self._save(model)
        self.run_directory.finish()
        return model

    def _decode_oracle(self, data: TrainingData, recipe: Recipe) -> DecodedImages | None:
        if not self.config.remove_shift:
            return None
        if recipe.calibrate or recipe.fixed_features:
            raise ConfigError("remove_shift=True needs a published recipe without calibration.")
        images, resize_config = self.dataset.splits["train"], data.splits["train"].resize_config
        return decode_dataset(images, resize_config, progress=self.progress)[0]

    def _build_identity(
        self, data: TrainingData, recipe: Recipe, oracle: DecodedImages | None
    ) -> dict[str, Any]:
        """Everything besides the recipe that the trained weights depend on."""
        config = self.config
        return {
            "seed": config.seed,
            "imbalance": config.imbalance,
            "draw_seed": DRAW_SEED if config.imbalance else None,
            "precision": config.precision,
            "processes": self.device_context.distributed.size,
            "weights_file": compute_weights_digest(recipe.network),
            "data": {
                name: describe_data(decoded)
                for name, decoded in data.splits.items()
                if name != "test"
            },
            "oracle": describe_data(oracle) if oracle else None,
            **(self.continuation.identity if self.continuation else {}),
            **(self.distillation.identity if self.distillation else {}),
        }

    def _train_and_score(
        self,
        data: TrainingData,
        context: TrainingContext,
        recipe_table: dict[str, Any],
        identity: dict[str, Any],
    ) -> Classifier:
        train = data.splits["train"]
        features = compute_features(context)
        if len(train) > _SILENT_SEARCH_SIZE:
            self.progress.note(f"Searching {len(train):,} images for near-duplicates.")
        index = TrainingIndex.build(train, features, self.config)
        if self.distillation:
            index = self.distillation.extend_index(index)
        continuation = self.continuation
        parent = continuation.parent if continuation and not continuation.is_frozen else None
        if parent:
            index = index.with_indirect(parent.training_index)
        problems = data.audit(index, self.progress)
        group_ids = compute_group_ids(index.duplicates.group_ids, train.images.groups)
        context = replace(context, splits=data.select_fitting_splits(index))
        fit = fit_model(context, group_ids, features)
        model = build_classifier(context, fit, self.config, recipe_table, identity, parent)
        held_out = None
        sample = embed_sample(context, features=features)
        model.novelty_detector = fit_detector(
            context, fit, group_ids, sample, is_frozen=features is not None
        )
        redactor = create_redactor(self.dataset, self.config)
        model.training_samples = TrainingSamples.build(train, *sample, redactor)
        if fit.held_out:
            images, output = fit.held_out
            if images is train.images:
                index = replace(index, out_of_fold=output)
            else:
                val = context.splits["val"]
                duplicate_ids = find_duplicate_groups(val.signatures, None, images.labels)
                group_ids = compute_group_ids(duplicate_ids, images.groups)
            if scores := model.held_out:
                model.held_out = scores.with_logits(output.logits, group_ids[output.indices])
            held_out = evaluate_held_out(model, images, output, group_ids)
        model.training_index = index
        self._score(model, data, problems, held_out, fit.history, fit.compute_diagnostics)
        if metrics := model.training["metrics"]:
            self.log({**metrics, "epoch": fit.history[-1]["epoch"]})
        return model

    def _load_finished_run(self, data: TrainingData) -> Classifier:
        """The saved model, scored again if the test split has changed since."""
        assert self.config.out
        directory, device = Path(self.config.out), self.config.device
        run_on_main_process = self.device_context.distributed.run_on_main_process
        model = run_on_main_process(lambda: Classifier.from_directory(directory, device))
        self.progress.note(f"{directory} holds this run, already finished.")
        if model.training.get("test_fingerprint", "") == data.test_fingerprint:
            return model
        self.progress.note("Its test split has changed, so it is scored again.")
        run_on_main_process(self._get_report_output(directory).check)
        train, held_out = data.splits["train"], None
        index = model.training_index = model.training_index or TrainingIndex.build(
            train, None, self.config
        )
        if index.out_of_fold:
            group_ids = compute_group_ids(index.duplicates.group_ids, train.images.groups)
            held_out = evaluate_held_out(model, train.images, index.out_of_fold, group_ids)
        self._score(
            model,
            data,
            data.audit(index, self.progress),
            held_out,
            decode_history(model.records.get(HISTORY_FILE, b"")),
            partial(recompute_diagnostics, model, train.images, self.config.precision),
        )
        self._save(model)
        return model

    def _score(
        self,
        model: Classifier,
        data: TrainingData,
        problems: list[Problem],
        held_out: Evaluation | None,
        history: list[dict[str, Any]],
        compute_diagnostics: Callable[[np.ndarray | None], Diagnostics],
    ) -> None:
        """Score ``model`` on its final split, and replace its records."""
        evaluation, metrics_as_given = evaluate_final_split(
            model, data.splits, self.config.precision, self.progress
        )
        images, index = data.splits["train"].images, model.training_index
        assert index
        group_ids = compute_group_ids(index.duplicates.group_ids, images.groups)
        result = RunResult(
            metadata=model.metadata,
            evaluation=evaluation or held_out,
            metrics_as_given=metrics_as_given,
            held_out=held_out,
            test_fingerprint=data.test_fingerprint,
            group_column=self.dataset.group_column,
            training_group_counts=count_groups(images.labels, group_ids, len(images.classes)),
            problems=problems,
            diagnostics=compute_diagnostics(evaluation.feature_means if evaluation else None),
            history=history,
            candidates=self._candidates,
        )
        redactor = create_redactor(self.dataset, self.config)
        run_on_main_process = self.device_context.distributed.run_on_main_process
        records = run_on_main_process(
            lambda: build_records(
                result,
                redactor,
                report=self.config.report,
                previous_summary=model.training,
                previous_records=model.records,
            )
        )
        if held_out and self.config.report:
            records |= run_on_main_process(
                lambda: build_suspected_label_records(model, held_out.scored, redactor)
            )
        if samples := model.training_samples:
            records[TRAINING_SAMPLES_FILE] = samples.to_bytes()
        model.records = {**records, TRAINING_INDEX_FILE: index.to_bytes()}

    def _save(self, model: Classifier) -> None:
        def write_directory(directory: Path) -> None:
            model.save(directory, overwrite=True)
            if REPORT_FILE in model.records:
                self._get_report_output(directory).record()

        if self.config.out is not None:
            distributed = self.device_context.distributed
            distributed.run_on_main_process(partial(write_directory, Path(self.config.out)))

    def _get_report_output(self, directory: Path) -> OutputFile:
        return OutputFile(directory / REPORT_FILE, "training report", self.config.overwrite)
