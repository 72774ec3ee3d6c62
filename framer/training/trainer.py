"""The training loop, shared by all stages, for any number of processes."""

import logging
import math
import signal
import sys
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from threading import Event
from typing import Any

import torch
from accelerate import Accelerator
from omegaconf import OmegaConf

from framer.data.clip_dataset import Batch, ClipDataset
from framer.migrations.training_runs import CONFIG_NAME, back_up_legacy_config, delete_legacy_config
from framer.training.accelerator import describe_setup, get_precision, make_accelerator, split_batch
from framer.training.architecture import check_architecture
from framer.training.checkpoints import (
    CheckpointManager,
    delete_checkpoints,
    gather_full_tensor,
    list_checkpoints,
    load_model_weights,
)
from framer.training.config import TrainConfig
from framer.training.ema import ExponentialMovingAverage
from framer.training.export import make_export_metadata, record_model_source, resolve_initial_checkpoints
from framer.training.metrics_logger import MetricsLogger, delete_logs
from framer.training.objectives.base import Objective
from framer.training.optimizers import make_optimizer
from framer.training.resume import check_can_resume, limit_validation_split, pin_initial_models
from framer.training.run_signature import FLOW_STAGES, TRAINING_RUN, get_run_signature
from framer.training.stages import make_dataset, make_objective
from framer.training.validation import Validator
from framer.utils.devices import handle_out_of_memory
from framer.utils.errors import FramerError, format_error
from framer.utils.files import write_atomically
from framer.utils.outputs import MARKER_FILE, lock_output

logger = logging.getLogger(__name__)

MAX_NON_FINITE_STEPS = 20  # the run fails after this many consecutive steps with a non-finite loss or gradient


def train(config: TrainConfig, overwrite: bool = False) -> None:
    """Train until `config.steps`, resuming from the latest checkpoint if there is one, and export the model.

    Args:
        config: The settings. The model is written to the subdirectory "model" of `config.output_dir`.
        overwrite: Whether to restart, instead of raising, if `config.output_dir` holds a different run.

    Raises:
        FramerError: The config, the data or the output directory is invalid, or the loss diverged.
        KeyboardInterrupt: SIGINT or SIGTERM stopped the run, and a checkpoint was saved.
    """
    accelerator = make_accelerator(config)
    logger.info("%s", describe_setup(config, accelerator))
    config = pin_initial_models(resolve_initial_checkpoints(config), overwrite)
    output_directory = Path(config.output_dir)
    model_directory = output_directory / "model"
    for key, source in (("init", config.init), ("base", config.base)):
        if source and Path(source).resolve() == model_directory.resolve():
            raise FramerError(f"output_dir={output_directory} would overwrite {key}={source}: change output_dir")

    is_main_process = accelerator.is_main_process
    must_restart = _is_restart_required(config, overwrite)
    if not must_restart:
        config = limit_validation_split(config)
        if is_main_process:
            back_up_legacy_config(output_directory)
    accelerator.wait_for_everyone()

    with (
        lock_output(output_directory, TRAINING_RUN, overwrite, is_main_process=is_main_process),
        closing(make_dataset(config, accelerator.device)) as dataset,
    ):
        # Built first, so that an invalid config does not cost the run that it was to replace.
        trainer = Trainer(config, dataset, accelerator)
        if must_restart or not list_checkpoints(output_directory / "checkpoints"):
            check_architecture(config, trainer.objective.network)  # runs of earlier releases may have unused keys
        accelerator.wait_for_everyone()
        if is_main_process and must_restart:
            delete_checkpoints(output_directory / "checkpoints")
            delete_legacy_config(output_directory)
        accelerator.wait_for_everyone()

        try:
            with handle_out_of_memory("reduce micro_batch_size or the clip size, or set gradient_checkpointing=true"):
                trainer.run()
        finally:
            for tracker in accelerator.trackers:
                tracker.finish()
        accelerator.wait_for_everyone()
        accelerator.state.destroy_process_group()  # the other processes need not wait for the export
        if is_main_process:
            trainer.export_model(model_directory)


def _is_restart_required(config: TrainConfig, overwrite: bool) -> bool:
    """Return whether the output directory holds a run that cannot be resumed. Without `overwrite`, raise instead."""
    output_directory = Path(config.output_dir)
    try:
        if (output_directory / MARKER_FILE).exists() or list_checkpoints(output_directory / "checkpoints"):
            check_can_resume(config)
    except FramerError:
        if overwrite:
            return True
        raise
    return False


def _check_initial_models_unchanged(config: TrainConfig, initial_signature: dict[str, Any]) -> None:
    """Raise if `init` or `base` changed during a diffusion run, whose export copies the frozen networks from them."""
    if config.stage in FLOW_STAGES:
        return
    current_digests = get_run_signature(config)["contents"]
    for key in ("init", "base"):
        if initial_signature["contents"].get(key) != current_digests.get(key):
            raise FramerError(
                f"the files of {key}={getattr(config, key)} changed during the run: restore them, then rerun"
            )


def _build_objective(config: TrainConfig, dataset: ClipDataset, accelerator: Accelerator) -> Objective:
    torch.manual_seed(config.seed)
    try:
        return make_objective(config, dataset, accelerator)
    except (TypeError, ValueError, IndexError, AttributeError) as error:  # the constructors validate `architecture`
        if isinstance(error, FramerError) or not config.architecture:
            raise
        raise FramerError(f"architecture is invalid: {format_error(error)}") from error


def get_learning_rate(config: TrainConfig, step: int) -> float:
    """Return the learning rate of the zero-based `step`, with linear warmup and optional cosine decay.

    The schedule has no state, so it needs no checkpointing and does not depend on the number of processes.
    """
    warmup_factor = min(1.0, (step + 1) / (config.optimizer.warmup_steps + 1))
    decay_factor = (1 + math.cos(math.pi * step / config.steps)) / 2 if config.optimizer.cosine_decay else 1
    return config.optimizer.lr * warmup_factor * decay_factor


class Trainer:
    """Optimizes the objective of `config.stage` on `dataset`, with gradient accumulation, logging and checkpoints."""

    def __init__(self, config: TrainConfig, dataset: ClipDataset, accelerator: Accelerator) -> None:
        self.config = config
        self.dataset = dataset
        self.accelerator = accelerator
        self.micro_batch_size, self.accumulation_steps = split_batch(config, accelerator.num_processes)

        self.objective = _build_objective(config, dataset, accelerator)
        network = self.objective.network.train()
        metadata = make_export_metadata(replace(config, precision=get_precision(accelerator)), dataset, network)
        optimizer = make_optimizer(network, config.optimizer)
        self.network, self.optimizer = accelerator.prepare(network, optimizer)
        self.ema = ExponentialMovingAverage(network, config.ema_decay) if config.ema_decay else None
        self.checkpoints = CheckpointManager(config, network, optimizer, self.ema, accelerator, metadata)
        self.validator = Validator(config, dataset, self.objective, accelerator)

    def run(self) -> None:
        """Train from the latest checkpoint until `config.steps`."""
        config = self.config
        state = self.checkpoints.load_latest()
        if self.accelerator.is_main_process:
            with write_atomically(Path(config.output_dir, CONFIG_NAME)) as temp_path:
                OmegaConf.save(OmegaConf.structured(config), temp_path)
            if state.step == 0:
                delete_logs(Path(config.output_dir))
        metrics_logger = MetricsLogger(config, self.accelerator, self.checkpoints.run_id)
        parameter_count = sum(parameter.numel() for parameter in self.checkpoints.parameters.values())
        logger.info("training %.1fM parameters from step %d", parameter_count / 1e6, state.step)

        non_finite_count = 0
        with closing(self.iterate_batches(state.samples)) as batches, _defer_stop_signals() as stop_event:
            while state.step < config.steps:
                learning_rate = get_learning_rate(config, state.step)
                start_time = time.perf_counter()
                loss, grad_norm = self.train_step(batches, learning_rate)
                step_seconds = time.perf_counter() - start_time
                state.step += 1
                state.samples += config.batch_size
                if self.ema is not None:
                    self.ema.update(state.step)

                if math.isfinite(grad_norm):
                    non_finite_count = 0
                    metrics_logger.log_train_step(state.step, loss, grad_norm, learning_rate, step_seconds)
                else:
                    non_finite_count += 1
                    if non_finite_count >= MAX_NON_FINITE_STEPS:
                        raise FramerError(
                            f"the loss or gradient has not been finite for {non_finite_count} steps: "
                            f"start a new run with optimizer.lr below {config.optimizer.lr:g}"
                        )
                    logger.warning("step %d skipped: its loss or gradient is not finite", state.step)

                is_last_step = state.step == config.steps
                must_stop = self._is_set_on_any_process(stop_event)
                is_checkpoint_due = state.step % config.checkpoint_every == 0 or self.checkpoints.is_milestone(
                    state.step
                )
                if must_stop or is_last_step or is_checkpoint_due:
                    self.checkpoints.save(state)
                if must_stop:
                    self.accelerator.wait_for_everyone()  # a launcher kills all processes once one has exited
                    logger.info("saved step %d: the same command resumes", state.step)
                    raise KeyboardInterrupt
                if config.validation.every and (is_last_step or state.step % config.validation.every == 0):
                    self.run_validation(state.step, metrics_logger)

    def iterate_batches(self, first_sample_index: int) -> Generator[Batch, None, None]:
        """Return this process's micro-batches. The processes take the sample indices in round-robin order."""
        accelerator = self.accelerator
        indices = range(first_sample_index + accelerator.process_index, sys.maxsize, accelerator.num_processes)
        return self.dataset.iterate_batches(indices, self.micro_batch_size, accelerator.device)

    def train_step(self, batches: Iterator[Batch], learning_rate: float) -> tuple[float, float]:
        """Accumulate gradients over the next micro-batches, and take one optimizer step.

        Returns:
            The loss, and the gradient norm before clipping. If the norm is not finite, the weights are unchanged.
        """
        scaler = self.accelerator.scaler
        micro_batches: Iterable[Batch] = islice(batches, self.accumulation_steps)
        if scaler is not None:
            micro_batches = list(micro_batches)
            initial_scale = float(scaler.get_scale())
        loss, grad_norm = self._compute_gradients(micro_batches)
        # A float16 overflow lowers the scale. The batch is then repeated, so that no training step is lost.
        while scaler is not None and math.isfinite(loss) and not math.isfinite(grad_norm) and scaler.get_scale() > 1:
            scaler.update(scaler.get_scale() * scaler.get_backoff_factor())
            self.optimizer.zero_grad()
            loss, grad_norm = self._compute_gradients(micro_batches)

        if math.isfinite(grad_norm):  # equal on all processes, so they all skip the same steps
            self.optimizer.param_groups[0]["lr"] = learning_rate
            self.optimizer.step()
        elif scaler is not None:
            scaler.update(initial_scale)  # the scale was not the cause
        self.optimizer.zero_grad()
        return loss, grad_norm

    def _compute_gradients(self, micro_batches: Iterable[Batch]) -> tuple[float, float]:
        """Accumulate, unscale and clip the gradients. Return the loss and their norm, which is NaN if the loss is."""
        accelerator = self.accelerator
        total_loss = torch.zeros([], device=accelerator.device)
        for index, batch in enumerate(micro_batches):
            # FSDP always synchronizes, because it would otherwise have to hold the gradients unsharded.
            skip_sync = index < self.accumulation_steps - 1 and not accelerator.is_fsdp2
            with accelerator.no_sync(self.network) if skip_sync else nullcontext():
                loss = self.objective.compute_loss(self.network, batch) / self.accumulation_steps
                accelerator.backward(loss)
            total_loss += loss.detach()
        mean_loss = accelerator.reduce(total_loss, "mean").item()

        parameters = self.checkpoints.parameters.values()
        norm_tensor = accelerator.clip_grad_norm_(parameters, self.config.optimizer.max_grad_norm)
        return mean_loss, gather_full_tensor(norm_tensor).item() if math.isfinite(mean_loss) else math.nan

    def run_validation(self, step: int, metrics_logger: MetricsLogger) -> None:
        """Validate the weights that would be exported, log the results, and save the weights if they are the best."""
        with nullcontext() if self.ema is None else self.ema.apply_to_network():
            result = self.validator.validate(self.network)
            if result.ranks_steps:
                self.checkpoints.save_if_best(step, result.metrics["loss"])
        metrics_logger.log_validation_metrics(step, result.metrics)
        if self.accelerator.is_main_process:
            metrics_logger.log_videos(step, result.videos)

    def export_model(self, model_directory: Path) -> None:
        """Write the model of the best checkpoint, or of the latest. Call this on the main process, after `run`."""
        _check_initial_models_unchanged(self.config, self.checkpoints.run_signature)
        checkpoint_path = self.checkpoints.find_final_checkpoint()
        record_model_source(Path(self.config.output_dir), None)
        with write_atomically(model_directory) as temp_directory:
            self.objective.export_model(load_model_weights(checkpoint_path), temp_directory)
        record_model_source(Path(self.config.output_dir), checkpoint_path)
        logger.info("wrote %s", model_directory)

    def _is_set_on_any_process(self, event: Event) -> bool:
        flag = torch.tensor(float(event.is_set()), device=self.accelerator.device)
        return bool(self.accelerator.reduce(flag, "sum") > 0)


@contextmanager
def _defer_stop_signals() -> Iterator[Event]:
    """Make SIGTERM and SIGINT set the yielded event, so that the current step can finish and be saved."""
    stop_event = Event()
    previous_handlers = {}
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        previous_handlers[signal_number] = signal.signal(signal_number, lambda *_: stop_event.set())
    try:
        yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
