"""Evaluates one method on one dataset: samples every clip, then scores every clip. Both phases are resumable."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
from accelerate import PartialState
from accelerate.utils import gather_object
from tqdm import tqdm

from framer.evaluation.clip_cache import CachedScorer, ClipCache
from framer.evaluation.comparability import list_dataset_caveats, list_method_caveats
from framer.evaluation.datasets import BenchmarkDataset, Clip
from framer.evaluation.ground_truth_tracks import GroundTruthTracker
from framer.evaluation.methods import InterpolationMethod, MethodOutput
from framer.evaluation.metrics import check_metric_available, get_metrics, is_static_clip, load_scorer
from framer.evaluation.precomputed import PrecomputedResults, describe_resizing
from framer.evaluation.report_directory import CLIP_SETTING_KEYS, SETTINGS_FILE_NAME, check_settings_match
from framer.evaluation.summary import ClipResult, Report, combine_seeds, explain_undefined_metric, summarize_seed
from framer.media.resizing import get_size
from framer.utils.errors import FramerError
from framer.utils.files import write_json
from framer.utils.fingerprints import compute_file_digest, compute_fingerprint
from framer.utils.source_digests import compute_modules_digest

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SCORING_MODULES = ("evaluation/metrics.py", "evaluation/neural_metrics.py")


class BenchmarkRun:
    """One method on one dataset, sharded over the processes of `state`.

    The first of `seeds` is cached in `output_directory` itself, and each other seed N in `seeds/N/`. A run with one
    seed can therefore be extended to several.
    """

    def __init__(
        self,
        dataset: BenchmarkDataset,
        method: InterpolationMethod | PrecomputedResults,
        tracker: GroundTruthTracker,
        seeds: Sequence[int],
        output_directory: Path,
        state: PartialState,
    ) -> None:
        self.dataset = dataset
        self.method = method
        self.tracker = tracker
        self.output_directory = output_directory
        self.state = state
        clip_settings = {key: getattr(dataset.protocol, key) for key in CLIP_SETTING_KEYS}
        settings = {"version": FORMAT_VERSION, "data": dataset.protocol.title, **clip_settings, **method.get_settings()}
        self.settings = json.loads(json.dumps(settings))  # The round trip turns tuples into lists, as in the file.
        self.caches = {
            seed: ClipCache(
                output_directory if seed == seeds[0] else output_directory / "seeds" / str(seed),
                self.settings | {"seed": seed, "tracks": tracker.name},
            )
            for seed in seeds
        }
        self.first_cache = self.caches[seeds[0]]

    def check_output_directory(self, overwrite: bool = False) -> None:
        """Raise a FramerError if the directory contains a run with other settings, unless `overwrite` is set."""
        if not overwrite:
            check_settings_match(self.output_directory, self.settings)

    def __call__(self, metric_names: Sequence[str], weights_directory: Path | None) -> Report:
        """Run the benchmark. Return the content of `report.json` on the main process, and {} on the others."""
        if self.state.is_main_process:
            write_json(self.output_directory / SETTINGS_FILE_NAME, self.settings, indent=1)
        weights_paths, skip_reasons = self._resolve_metrics(metric_names, weights_directory)

        if isinstance(self.method, InterpolationMethod):
            for clip in self._iterate_shard("sampling"):
                self._sample_clip(clip, self.method)
            self.method.unload_model()  # before the metrics' networks are loaded
            self.tracker.unload_model()

        scorers = self._make_scorers(weights_paths)
        shard_results = [self._score_clip(clip, scorers) for clip in self._iterate_shard("scoring")]
        self.tracker.unload_model()
        results = sorted(gather_object(shard_results), key=lambda result: result.name)
        self.dataset.check_clip_count(len(results))
        return self._build_report(results, list(weights_paths), skip_reasons) if self.state.is_main_process else {}

    def load_output(self, clip: Clip, ground_truth: np.ndarray) -> MethodOutput:
        """Read the first seed's output for a clip that has been sampled."""
        if isinstance(self.method, PrecomputedResults):
            return self.method.read_output(clip, ground_truth)
        return self.first_cache.load_output(clip, ground_truth)

    def _resolve_metrics(
        self, metric_names: Sequence[str], weights_directory: Path | None
    ) -> tuple[dict[str, Path | None], dict[str, str]]:
        """Return the weights path of each metric that all processes can compute, and why each other one is skipped."""
        weights_paths, skip_reasons = {}, {}
        for name in metric_names:
            try:
                weights_paths[name] = check_metric_available(name, self.dataset, weights_directory)
            except FramerError as error:
                skip_reasons[name] = str(error)
        for process_reasons in gather_object([skip_reasons]):  # A download may have failed on one node only.
            skip_reasons |= process_reasons
        for name, reason in skip_reasons.items():
            logger.warning("%s is not computed: %s", name, reason)
            weights_paths.pop(name, None)
        return weights_paths, skip_reasons

    def _make_scorers(self, weights_paths: Mapping[str, Path | None]) -> dict[str, CachedScorer]:
        scorers = {}
        for name, weights_path in weights_paths.items():
            metric = get_metrics(self.dataset.protocol)[name]
            if metric.scorer or metric.load_network:
                weights_digest = weights_path and compute_file_digest(weights_path)
                fingerprint = compute_fingerprint([compute_modules_digest(*SCORING_MODULES), weights_digest])
                load = cache(partial(load_scorer, metric, weights_path, self.state.device))
                scorers[name] = CachedScorer(load, fingerprint, metric.requires_masks)
        return scorers

    def _iterate_shard(self, description: str) -> Iterator[Clip]:
        """Iterate over this process's clips, with a progress bar on the main process."""
        state, clip_count = self.state, self.dataset.max_clip_count
        clips = islice(self.dataset, state.process_index, None, state.num_processes)
        shard_size = clip_count and clip_count // state.num_processes
        disable = None if state.is_main_process else True  # None disables the bar if there is no terminal.
        return tqdm(clips, description, shard_size, unit="clip", disable=disable)

    def _sample_clip(self, clip: Clip, method: InterpolationMethod) -> None:
        ground_truth = clip.load_frames()
        get_trajectories = cache(partial(self.tracker.compute_trajectories, clip, ground_truth))
        for seed, clip_cache in self.caches.items():
            if not clip_cache.has_output(clip, ground_truth):
                clip_cache.save_output(clip, ground_truth, method(clip, ground_truth, get_trajectories(), seed))

    def _score_clip(self, clip: Clip, scorers: Mapping[str, CachedScorer]) -> ClipResult:
        ground_truth = clip.load_frames()
        usage_by_seed = {}
        for seed, clip_cache in self.caches.items():
            if isinstance(self.method, PrecomputedResults):
                trajectories = self.tracker.compute_trajectories(clip, ground_truth)
                output = replace(self.method.read_output(clip, ground_truth), trajectories=trajectories)
            else:
                output = clip_cache.load_output(clip, ground_truth)
            clip_cache.update_scores(clip, ground_truth, output, scorers)
            usage_by_seed[seed] = output.usage
        resizing = output.source_size and describe_resizing(output.source_size, get_size(ground_truth[0]))
        return ClipResult(clip.name, clip.sequence, is_static_clip(ground_truth), resizing, usage_by_seed)

    def _build_report(self, results: list[ClipResult], metric_names: list[str], skip_reasons: dict[str, str]) -> Report:
        protocol = self.dataset.protocol
        if all(result.is_static for result in results):  # Then they dominate no other clips.
            results = [result._replace(is_static=False) for result in results]
        summaries = {
            seed: summarize_seed(results, seed, clip_cache.load_scores, metric_names, protocol.gap)
            for seed, clip_cache in self.caches.items()
        }
        scores = combine_seeds(summaries)
        undefined_names = [name for name in metric_names if name not in scores["metrics"]]

        caveats = []
        if protocol.paper:
            caveats += list_dataset_caveats(self.dataset, len(results))
            if isinstance(self.method, InterpolationMethod):
                caveats += list_method_caveats(self.method, protocol)
            if any(result.is_static for result in results):
                caveats.append("its PSNR excludes static clips")
        clips = scores.pop("clips")
        return {
            **scores,
            "not_computed": skip_reasons | {name: explain_undefined_metric(name) for name in undefined_names},
            "clip_count": len(results),
            "comparable": bool(protocol.paper) and not caveats,
            "caveats": caveats,
            "lpips_network": protocol.lpips,
            "resized": dict(Counter(result.resizing for result in results if result.resizing)),
            "settings": self.settings,
            "clips": clips,
        }
