"""Makes the `Plan` of a run."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tailwise.common.cache import compute_digest
from tailwise.common.progress import Progress
from tailwise.config.fine_tuning import (
    BLOCK_COUNT,
    MIN_SAMPLE_COUNT,
    FineTuningConfig,
    build_fine_tuning_recipe,
    compute_gmacs,
    get_gmacs_budget,
    select_preset,
    size_fine_tuning,
)
from tailwise.config.plan import Plan
from tailwise.config.presets import (
    CHEAPEST_TIER,
    DINO_BASE,
    DINO_SMALL,
    PRESETS,
    DataShape,
    build_scratch_recipe,
    select_affordable_tier,
)
from tailwise.config.recipe import NetworkSpec
from tailwise.config.serialization import parse_config_value
from tailwise.config.train_config import TrainConfig
from tailwise.config.workload import Workload
from tailwise.data.dataset import DatasetSplits, ImageSet
from tailwise.training.device import DeviceContext
from tailwise.training.distributed import DistributedContext
from tailwise.workflows.planning.geometry import choose_letterbox, choose_views
from tailwise.workflows.planning.ridge import TrialScore
from tailwise.workflows.planning.sampling import draw_trial_sample
from tailwise.workflows.planning.time_limit import TimeLimitError, TimeModel
from tailwise.workflows.planning.trials import Trials
from tailwise.workflows.recipe_selection import build_recipe, describe_shape
from tailwise.workflows.run_directory import RunDirectory

_SAMPLE_SIZES = {"fast": 320, "standard": 640, "best": 960}
_MIN_SAMPLE_SIZE = 100  # smaller samples cannot tell the candidates apart
_PROBE_SIZE, _PROBE_DEPTH = 84, 8
_PROBE_PASS_COUNT = 12  # about all probes' cost, in passes at that size and depth
# On photos of everyday objects, the last third of the blocks cuts the loss by more than this.
_MIN_LATE_BLOCK_GAIN = 0.14
_SOLVED_ACCURACY = 0.99
_TRAINING_TRIAL_EPOCHS = 6, 20  # of the pretrained and of the built-in network


type Candidate = dict[str, Any]  # an element of the key ``candidates`` in metrics.json


def resolve_plan(
    config: TrainConfig,
    dataset: DatasetSplits,
    device_context: DeviceContext,
    progress: Progress,
    run_directory: RunDirectory | None = None,
) -> tuple[Plan, list[Candidate]]:
    """The plan and the candidates of the run that is resumed in ``run_directory``, or new ones."""
    distributed = device_context.distributed

    def resolve() -> tuple[Plan, list[Candidate]]:
        table, candidates = run_directory.read_plan() if run_directory else ({}, [])
        if table.get("key") == _compute_plan_key(config, dataset):
            return parse_config_value(Plan, table, "plan"), candidates
        alone = replace(device_context, distributed=DistributedContext(), compile=False)
        return Planner(config, dataset, alone, progress, distributed.size).make_plan()

    return distributed.run_on_main_process(resolve)


def _compute_plan_key(config: TrainConfig, dataset: DatasetSplits) -> str:
    """A digest of what a `Plan` is made from, as far as a run's identity does not check it."""
    options = (
        config.preset, config.fine_tune, config.is_adaptive, bool(config.time_limit),
        config.backbone, config.image_size, config.epochs,
    )  # fmt: skip
    return compute_digest(json.dumps(options), dataset.splits["train"].counts.tobytes())


@dataclass
class Planner:
    """Chooses among a frozen backbone, a fine-tuned one and the built-in network.

    Without a time limit it reads no clock, and its result depends on the data and the device.

    Attributes:
        config: The user's options.
        dataset: Only the training split is read. Of the others, the size counts.
        device_context: That of the run, which must be a single process's.
        progress: Receives notes.
        process_count: The number of processes that will train.
    """

    config: TrainConfig
    dataset: DatasetSplits
    device_context: DeviceContext
    progress: Progress
    process_count: int = 1
    _candidates: list[Candidate] = field(default_factory=list, init=False)
    _spent_gmacs: float = field(default=0, init=False)  # by the trials so far

    @property
    def _images(self) -> ImageSet:
        return self.dataset.splits["train"]

    @cached_property
    def _shape(self) -> DataShape:
        return describe_shape(self._images)

    @cached_property
    def _workload(self) -> Workload:
        return Workload.from_splits(self.dataset.splits, self._shape.class_count)

    @cached_property
    def _time_model(self) -> TimeModel | None:
        if not self.config.deadline:
            return None
        return TimeModel.measure(
            self.config, self._images, self._workload, self.device_context, self.process_count
        )

    @cached_property
    def _preset(self) -> str:
        if self._time_model and not self.config.preset:
            return select_preset(self._time_model.available_gmacs)
        return self.config.preset or "standard"

    def make_plan(self) -> tuple[Plan, list[Candidate]]:
        """Return the plan, and the candidates that were tried.

        Raises:
            ConfigError: If the time limit is too short for any model.
        """
        config, plan = self.config, Plan()
        if not (config.is_adaptive or config.fine_tune or config.deadline):
            return plan, []
        if self._time_model and not config.preset:
            plan = Plan(preset=self._preset)
        if config.is_adaptive or config.fine_tune:
            plan = self._choose_model(plan)
        elif config.is_pretrained_preset and not config.backbone:
            plan = self._plan_frozen(plan) or replace(plan, tier=CHEAPEST_TIER)
        if self._time_model and not (plan.fine_tuning and not config.backbone):
            plan = self._fit_time_limit(plan, self._time_model)
        key = _compute_plan_key(config, self.dataset)
        return replace(plan, key=key), self._candidates

    def _fit_time_limit(self, plan: Plan, time_model: TimeModel) -> Plan:
        """Time the recipe's own network. A preset that the limit has selected can step down."""
        if plan.tier and plan.tier != CHEAPEST_TIER and not self.config.image_size:
            return plan  # it was selected to fit
        try:
            recipe = build_recipe(self.config, self._shape, plan)
            return replace(plan, max_sample_count=time_model.count_samples(recipe))
        except TimeLimitError:
            if plan.preset not in PRESETS[1:] or self.config.recipe:
                raise
        cheaper = PRESETS[PRESETS.index(plan.preset) - 1]
        return self._fit_time_limit(replace(plan, preset=cheaper), time_model)

    def _get_budget(self) -> float:
        """Billions of multiply-accumulates for the rest of the run."""
        context = self.device_context
        budget = get_gmacs_budget(self._preset, context.device.type, context.precision)
        budget -= self._spent_gmacs
        if not self._time_model:
            return budget
        available = self._time_model.available_gmacs
        return min(budget, available) if self.config.preset else available

    def _choose_model(self, plan: Plan) -> Plan:
        config, sample_size = self.config, _SAMPLE_SIZES[self._preset]
        if self._time_model:
            self._time_model.check_any_model_fits()
        trial_gmacs = _PROBE_PASS_COUNT * sample_size * compute_gmacs(_PROBE_SIZE, _PROBE_DEPTH)
        sample = None
        # A weights file holds one model, which is the frozen one unless the user says otherwise.
        has_weights = config.fine_tune or not (config.weights and Path(config.weights).is_file())
        if has_weights and not config.backbone and 4 * trial_gmacs <= self._get_budget():
            sample = draw_trial_sample(self._images, sample_size)
        if not sample or len(sample.images) < _MIN_SAMPLE_SIZE:
            frozen = None if config.fine_tune else self._plan_frozen(plan)
            return frozen or replace(plan, fine_tuning=self._size_fine_tuning())

        self.progress.note(f"Trying candidates on {len(sample.images):,} images.")
        self._spent_gmacs += trial_gmacs
        trials = Trials(
            sample, str(config.weights) if config.weights else None, self.device_context
        )
        spec = NetworkSpec(
            backbone=DINO_SMALL, pretrained=True, image_size=_PROBE_SIZE, max_pool=True
        )
        whole = trials.run_probe(replace(spec, depth=BLOCK_COUNT)).score
        spec = replace(spec, depth=_PROBE_DEPTH)
        early = trials.run_probe(spec).score
        # Where the late blocks add little, they have specialised in other images than these.
        suits_backbone = (
            whole.loss < (1 - _MIN_LATE_BLOCK_GAIN) * early.loss
            or whole.balanced_accuracy >= _SOLVED_ACCURACY
        )
        if suits_backbone and not config.fine_tune and (frozen := self._plan_frozen(plan)):
            self._candidates = trials.list_candidates(selected=whole)
            return frozen
        return self._plan_training(plan, trials, spec, needs_all_blocks=suits_backbone)

    def _plan_frozen(self, plan: Plan) -> Plan | None:
        """None if the time limit is too short for a pass over all images."""
        if not self._time_model:
            return plan
        image_count = self._shape.image_count + self._workload.evaluated_count
        max_gmacs = self._time_model.available_gmacs / image_count
        tier = select_affordable_tier(self.config.preset, self._shape, max_gmacs)
        return replace(plan, tier=tier) if tier else None

    def _plan_training(
        self, plan: Plan, trials: Trials, spec: NetworkSpec, *, needs_all_blocks: bool
    ) -> Plan:
        """Choose the resizing, the augmentation and the size, and then between the two networks."""
        spec = choose_letterbox(trials, spec, self._images)
        choices: dict[str, Any] = {
            "letterbox": spec.letterbox, "max_pool": True, **choose_views(trials, spec),
        }  # fmt: skip
        sample, selected, is_small = trials.sample, trials.run_probe(spec).score, False
        size = self._size_fine_tuning(needs_all_blocks=needs_all_blocks).image_size
        if size > 1.5 * _PROBE_SIZE and not self.config.image_size:
            larger = replace(spec, image_size=min(size, 252))
            score = trials.run_probe(larger).score
            self._spent_gmacs += len(sample.images) * compute_gmacs(larger.image_size, _PROBE_DEPTH)
            gain, standard_error = score.compute_gain(selected)
            # Fine-tuning makes more of small details than a frozen network does, so only a
            # clear loss counts against them.
            is_small = gain < -standard_error
            selected = selected if is_small else score
        can_score = len(np.unique(sample.images.labels[sample.is_held_out])) > 1
        if self._preset != "fast" and not self.config.fine_tune and can_score:
            selected, built_in = self._train_both_networks(trials, choices)
            gain, standard_error = built_in.compute_gain(selected)
            if gain > 2 * standard_error:
                self._candidates = trials.list_candidates(selected=built_in)
                return replace(plan, from_scratch=True)
        self._candidates = trials.list_candidates(selected=selected)
        sized = self._size_fine_tuning(needs_all_blocks=needs_all_blocks, is_small=is_small)
        return replace(plan, fine_tuning=replace(sized, **choices))

    def _train_both_networks(
        self, trials: Trials, choices: dict[str, Any]
    ) -> tuple[TrialScore, TrialScore]:
        """The scores of a pretrained network with ``choices``, and of the built-in one."""
        images = trials.sample.images
        shape = replace(self._shape, image_count=len(images), class_count=len(images.counts))
        pretrained_epochs, built_in_epochs = _TRAINING_TRIAL_EPOCHS
        small = FineTuningConfig(
            depth=_PROBE_DEPTH, image_size=_PROBE_SIZE, **choices,
            sample_count=pretrained_epochs * len(images),
        )  # fmt: skip
        self._spent_gmacs += 3 * small.sample_count * compute_gmacs(_PROBE_SIZE)  # about both's
        return (
            trials.run_training(build_fine_tuning_recipe("trial", shape, small)),
            trials.run_training(build_scratch_recipe("fast", shape, epochs=built_in_epochs)),
        )

    def _size_fine_tuning(
        self, *, needs_all_blocks: bool = False, is_small: bool = False
    ) -> FineTuningConfig:
        config = self.config
        is_large = self.device_context.device.type == "cuda" and self._preset != "fast"
        sized = size_fine_tuning(
            self._workload,
            self._shape.median_side,
            self._get_budget(),
            backbone=DINO_BASE if is_large else DINO_SMALL,
            image_size=config.image_size,
            max_image_size=112 if is_small else None,
            needs_all_blocks=needs_all_blocks or bool(config.backbone),
            needs_whole_epoch=not self._time_model,
        )
        if config.backbone:
            return replace(sized, backbone=config.backbone, depth=None)
        if not (time_model := self._time_model):
            return sized
        gmacs = 3 * compute_gmacs(sized.image_size, sized.depth, sized.backbone)
        sample_count = time_model.allow_for_decoding(
            sized.sample_count, gmacs / time_model.gmacs_per_second, sized.image_size
        )
        return replace(sized, sample_count=max(MIN_SAMPLE_COUNT, sample_count))
