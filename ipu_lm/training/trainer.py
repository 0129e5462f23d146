"""The trainer, which every task and `ipu_lm.train` run on every back end."""

from __future__ import annotations

import dataclasses
import itertools
import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Callable, Generator, Mapping, NoReturn, Sequence

import numpy as np

from ipu_lm.backends.session import Session
from ipu_lm.core import distributed
from ipu_lm.core.base import Weights
from ipu_lm.core.console import logger
from ipu_lm.core.errors import Stopped, UserError, describe
from ipu_lm.core.state import State
from ipu_lm.data.feed import StepBatch
from ipu_lm.data.files import READERS_VERSION
from ipu_lm.emulator import counters
from ipu_lm.interop.hub import commits_in_use
from ipu_lm.program.plan import Plan
from ipu_lm.program.planner import check_rates, fitting_program, make_plan
from ipu_lm.program.program import Program
from ipu_lm.program.target import Target
from ipu_lm.training.agreement import agree_on_data, checksum
from ipu_lm.training.logs import Reporter
from ipu_lm.training.rates import learning_rate
from ipu_lm.training.run_folder import RunRecord, finite
from ipu_lm.training.settings import RunSettings, identity_of
from ipu_lm.training.start import Start
from ipu_lm.training.stopping import Deadline, DivergenceGuard, StopSignals
from ipu_lm.training.task import InternalTask, StepResult
from ipu_lm.training.validation import Validator

_SECONDS_BETWEEN_CHECKPOINTS = 30 * 60
_OTHER_BATCHES = (
    "processes 0 and {} have different batches for step {}. ipu_lm divides each batch between them "
    "itself, so give them the same data and random numbers, and use no DistributedSampler"
)


def training_plan(task: InternalTask, settings: RunSettings, target: Target, rows: int) -> Plan:
    outputs, optimizer = task.training_outputs, settings.optimizer
    return make_plan(
        task.graph, target, settings.execution, rows=rows, outputs=outputs, optimizer=optimizer
    )


class Trainer:
    """The training loop, which makes a run's remaining steps and saves, validates and stops.

    Constructing it reads and checks the data and plans the program, so that nothing is refused
    once it trains. Under torchrun, every process makes the same calls in the same order.
    """

    def __init__(
        self,
        task: InternalTask,
        settings: RunSettings,
        target: Target,
        record: RunRecord,
        start: Start,
    ) -> None:
        self._task, self._settings, self._target, self._record = task, settings, target, record
        self._feed = task.feed()
        self.total = settings.training.steps  # None if only the end of the data can tell
        if not self.total and self._feed.epoch_steps:
            self.total = settings.training.epochs * self._feed.epoch_steps
        self._steps = range(start.state.step, self.total or sys.maxsize)
        self._rate = task.rate() or partial(
            learning_rate, settings.learning_rate, total_steps=self._steps.stop
        )
        is_compared = record.path or start.checkpoint or not distributed.is_alone()
        self._fingerprint = self._feed.fingerprint if is_compared else None
        agree_on_data(self._fingerprint)
        self._check_start(start)
        self.program = self._plan()
        self.monitor = task.monitor(self._feed)
        lengths = {
            "the number of updates": self.total,
            "the interval of validation": self.monitor and self.monitor.interval,
        }
        distributed.agree(lengths, "give every process the same data and settings")
        self._check_calls()

        self._guard = DivergenceGuard(self.total)
        self._signals = StopSignals(saves=bool(record.path))
        self._last: StepResult | None = None
        self._position: Mapping[str, Any] = {}  # in the data, after that update
        self._saved, self._saved_at, self._saving_seconds = start, time.monotonic(), 0.0
        self._ends_everywhere = False  # whether all processes are raising at the same point

    @property
    def has_trained(self) -> bool:
        return self._last is not None

    def compile(self) -> Session:
        return Session(self._task.graph, self.program, self._target, self._saved.state)

    def run(self, reporter: Reporter, validator: Validator | None, deadline: Deadline) -> State:
        """Train to the end, and return the state to export: the last, or the best."""
        record, step = self._record, self._steps.start
        if not (self._is_complete() and record.is_finished(self.total)):
            record.rewind(step)
            if validator and validator.is_due(step, is_last=not self._steps):
                validator.validate(self._saved)  # It was cut short last time.
        if self._is_complete():
            logger.info(f"Training is already complete, at step {step}")
            return self._hand_over()

        if self._task.exports:  # Otherwise any scores in the folder are the user's.
            record.remove_scores(self._task.score_files)
        if record.path and (base := Weights.of(self._saved.state.weights).base):
            commit = f" at {base.commit}" if base.commit else ""
            logger.info(f"Checkpoints leave the frozen weights in {base.name}{commit}")
            if distributed.rank() == 0:
                base.digests()  # Now, since a save may have only seconds before a kill.
        with closing(self.compile()) as session:
            try:
                with self._signals, reporter:
                    self._train(session, reporter, validator, deadline)
            except BaseException:
                self._salvage(session)
                raise
            return self._hand_over()

    def _train(
        self, session: Session, reporter: Reporter, validator: Validator | None, deadline: Deadline
    ) -> None:
        with ExitStack() as stack:
            if self._settings.actions.profile and self._record.path:
                stack.enter_context(session.trace_to(self._record.path / "trace.json"))
                stack.enter_context(counters.recording_to(self._record.path / "counters.json"))
            devices = stack.enter_context(ExitStack())
            devices.enter_context(session)
            for numbers, read in stack.enter_context(closing(self._calls())):
                updates = self._update(session, numbers, read)
                if not updates:
                    break
                failure = self._report(updates, reporter)
                self._save_or_stop(session, updates, failure, deadline)
                step = updates[-1].step
                if validator and step != self.total and validator.is_due(step):
                    self._save_unless_diverged(session)
                    devices.close()  # Validation takes its turn on them.
                    self._validate(validator)
                    if self._record.stopped_early(step):
                        return
                    devices.enter_context(session)
            self._save_unless_diverged(session)
        step = self._saved.state.step
        if self.total and step < self.total:
            raise UserError(f"The task's feed ended before step {self.total}")
        if validator and validator.is_due(step, is_last=True):
            self._validate(validator)

    def _calls(self) -> Generator[tuple[range, Callable[[], list[StepBatch]]], None, None]:
        """Yield each device call's step numbers, from 0, and a function to read their batches."""
        feed = self._feed.steps(self._saved.metadata.get("position"))
        with ThreadPoolExecutor(1, "feed") as reader:

            def reading(numbers: range) -> Callable[[], list[StepBatch]]:
                def read() -> list[StepBatch]:
                    return list(itertools.islice(feed, len(numbers)))

                return reader.submit(read).result if self._task.reads_ahead else read

            numbers = self._call_from(self._steps.start)
            read = reading(numbers)
            while numbers:
                following = self._call_from(numbers.stop)
                read_following = reading(following)
                yield numbers, read
                numbers, read = following, read_following

    def _call_from(self, first: int) -> range:
        """Return the steps of the device call that starts at `first`. It ends at a validation."""
        stop = min(first + self.program.batch.device_iterations, self._steps.stop)
        if self.monitor:
            stop = min(stop, (first // self.monitor.interval + 1) * self.monitor.interval)
        return range(first, stop)

    def _update(
        self, session: Session, numbers: range, read: Callable[[], list[StepBatch]]
    ) -> list[StepResult]:
        """Make one call to the device, unless the data has ended."""
        began, failure = time.perf_counter(), None
        try:
            batches = read()
            rates = [self._rate(number) for number in numbers[: len(batches)]]
            digest: Any = list(map(self._digest, batches)), [f"{rate:.6g}" for rate in rates]
        except Exception as error:
            failure, digest = error, None
        digests = distributed.gather(digest)
        if None in digests:
            self._end_with(session, failure)
        if rank := distributed.first_to_differ([of_batches for of_batches, _ in digests]):
            self._end_with(session, UserError(_OTHER_BATCHES.format(rank, numbers.start + 1)))
        if rank := distributed.first_to_differ(digests):
            differs = f"processes 0 and {rank} have different learning rates"
            self._end_with(session, UserError(f"{differs} for step {numbers.start + 1}"))
        if not batches:
            return []
        waiting = (time.perf_counter() - began) / len(batches)
        results = session.run_steps(
            [{**batch.streams, "learning_rate": rate} for batch, rate in zip(batches, rates)]
        )
        seconds = (time.perf_counter() - began) / len(batches)
        return [
            StepResult(number + 1, batch, rate, outputs, seconds, waiting)
            for number, batch, rate, outputs in zip(numbers, batches, rates, results)
        ]

    def _digest(self, batch: StepBatch) -> int:
        """Summarise a batch as a number, which must be the same in every process."""
        # Replicas each compute whole rows, but a pipeline's stages must all see the same ones.
        may_differ = self._task.may_augment and self.program.depth == 1
        if may_differ or distributed.is_alone():
            return batch.samples
        return checksum(map(np.asarray, batch.streams.values()))

    def _report(self, updates: Sequence[StepResult], reporter: Reporter) -> BaseException | None:
        """Log the updates and pass them to the task. Return its error, to raise after saving."""
        for update in updates:
            reporter.report(update, self._task.describe_update(update))
            self._guard.note(update)
        self._last = updates[-1]
        try:
            for update in updates:
                self._task.after_update(update)
        except BaseException as error:
            return error
        finally:
            if self._record.path:  # Now, since a read that fails may draw random numbers first.
                self._position = self._task.stored_position(self._last.batch)
        return None

    def _end_with(self, session: Session, failure: BaseException | None) -> NoReturn:
        """Save a checkpoint and raise `failure`, or else an error that quotes another rank's."""
        causes = distributed.gather(failure and f"{distributed.rank()} failed: {describe(failure)}")
        self._save_unless_diverged(session)
        self._ends_everywhere = True
        raise failure or UserError(f"Process {next(filter(None, causes))}")

    def _save_or_stop(
        self,
        session: Session,
        updates: Sequence[StepResult],
        failure: BaseException | None,
        deadline: Deadline,
    ) -> None:
        """Save if a checkpoint is due, and stop all processes if any of them has cause to."""
        step, seconds = updates[-1].step, sum(update.seconds for update in updates)
        own = (
            self._signals.received,
            failure is not None,
            step != self.total and deadline.is_within(2 * (seconds + self._saving_seconds)),
            time.monotonic() + seconds - self._saved_at >= _SECONDS_BETWEEN_CHECKPOINTS,
        )
        signal, failed, out_of_time, overdue = map(max, zip(*distributed.gather(own)))
        if failed:
            self._end_with(session, failure)
        if signal or out_of_time or self._guard.is_stuck:
            self._save_unless_diverged(session)
            self._ends_everywhere = True
            raise self._stopped(signal)
        interval = self._settings.output.save_steps or math.inf
        is_due = overdue or any(update.step % interval == 0 for update in updates)
        if is_due and self._record.path and not self._guard.is_suspect:
            self._save(session)

    def _save_unless_diverged(self, session: Session) -> None:
        """Save a checkpoint, and raise if the run has diverged or keeps skipping updates.

        Diverged weights are not saved, since pruning would then delete the good checkpoints.
        """
        if not self._guard.has_diverged:
            self._save(session)
        if self._guard.has_diverged or self._guard.is_stuck:
            self._ends_everywhere = True
            raise self._guard.error(self._saved.checkpoint)

    def _save(self, session: Session) -> None:
        last, began = self._last, time.monotonic()
        if last is None or last.step == self._saved.state.step:
            return
        metadata = self._metadata(last) if self._record.path else {}
        state, path = self._record.save_checkpoint(session, metadata)
        self._saved, self._saved_at = Start(state, metadata, path), time.monotonic()
        self._saving_seconds = self._saved_at - began

    def _metadata(self, last: StepResult) -> dict[str, Any]:
        return {
            "settings": identity_of(self._settings),
            "architecture": dict(self._task.stored_architecture()),
            "commits": commits_in_use(),
            "data": self._fingerprint,
            "readers": READERS_VERSION,
            "position": self._position,
            "learning_rate": last.learning_rate,
            "precision": {self._target.backend: self._target.precision},
            "loss_scaling": self._settings.execution.loss_scaling,
            "wandb_id": self._record.wandb_id,
        }

    def _validate(self, validator: Validator) -> None:
        validator.validate(self._saved)
        if signal := max(distributed.gather(self._signals.received)):
            self._ends_everywhere = True
            raise self._stopped(signal)

    def _stopped(self, signal: int) -> Stopped:
        stopped = f"Stopped after step {self._saved.state.step}"
        if not self._record.path:
            return Stopped(stopped, signal)
        logger.warning(f"{stopped}. The same command resumes the run.")
        return Stopped("Training was stopped and saved; the same settings resume it", signal)

    def _is_complete(self) -> bool:
        return not self._steps or self._record.stopped_early(self._steps.start)

    def _hand_over(self) -> State:
        state = self._saved.state
        if self._record.prefers_best(state.step, self._task.uses_best):
            state = self._record.best_or(state)
        self._task.receive_weights(lambda: state.weights)
        return state

    def _salvage(self, session: Session) -> None:
        """Give the task the latest weights after an interrupt or an error, if that is safe."""

        def weights() -> Any:
            # Without a checkpoint, calling again must find the starting weights.
            if self._guard.has_diverged or (self._record.path and not self._saved.checkpoint):
                raise UserError("there are no weights from which to go on")
            return finite(session.state(with_moments=False)).weights

        if self._last and (self._ends_everywhere or distributed.is_alone()):
            try:
                self._task.receive_weights(weights)
            except UserError as error:
                logger.warning(f"The graph keeps its starting weights: {error}")

    def _check_start(self, start: Start) -> None:
        """Refuse to continue a checkpoint on other data, at other rates or past the end."""
        step, stored = start.state.step, start.metadata
        if start.checkpoint:
            self._task.check_resumed(stored.get("architecture", {}))
        task, is_older = self._task, stored.get("readers", 1) < READERS_VERSION
        if "data" in stored and (
            stored["data"] != self._fingerprint or (is_older and task.was_misread())
        ):
            cause = ""
            if task.reads_files and is_older:
                cause = ", or this version of ipu-lm corrects how the earlier one read your files"
            raise UserError(
                f"The training data or its tokenizer has changed since the checkpoint{cause}; "
                f"choose another --output_dir{task.changed_data_advice}"
            )
        if step > self._steps.stop:
            raise UserError(
                f"The checkpoint is at step {step}, past this run's {self.total}; "
                "raise --steps, which counts from the start of training"
            )
        rate = stored.get("learning_rate")
        if rate is not None and not math.isclose(rate, now := self._rate(step - 1), rel_tol=1e-6):
            raise UserError(
                f"The learning rate of step {step} was {rate:g} and is now {now:g}; to go on at "
                f"other rates, choose another --output_dir, with --resume_from {start.checkpoint}"
            )
        if (warmup := self._settings.learning_rate.warmup_steps or 0) > self._steps.stop:
            logger.warning(f"The run ends at step {self.total}, inside its {warmup} --warmup_steps")

    def _plan(self) -> Program:
        """Plan a program with enough rows for the fullest step, and log it."""
        task, settings, steps = self._task, self._settings, self._steps.stop
        rows, needed = settings.execution.rows_per_step, self._feed.most_rows(steps)
        if rows == "auto":
            rows = needed
        elif rows < needed and rows < (needed := self._feed.most_rows(steps, exactly=True)):
            raise UserError(f"--rows_per_step is {rows}, but a step may need {needed}")
        elif not self._target.spec.compiled:  # More room would only count against its memory.
            rows = needed
        plan = training_plan(task, settings, self._target, rows)
        program = fitting_program(plan)
        self.spare_target = dataclasses.replace(self._target, memory=plan.spare_memory())
        logger.info(
            f"Batch: {task.describe_batch(settings.training.global_batch_size)} in up to {needed} "
            f"rows, with room for {program.batch}; {self.total or 'an unknown number of'} updates"
        )
        size = sum(parameter.numel() for parameter in task.graph.parameters())
        trained = sum(each.numel() for each in task.graph.parameters() if each.requires_grad)
        share = f", of which {trained:,} train" if trained < size else ""
        logger.info(f"Model: {len(task.graph.stages)} stage(s), {size:,} parameters{share}")
        blocks = ", ".join(block.name for block in program.blocks)
        logger.info(f"Schedule: {program.schedule} ({blocks}); offload: {program.offload}")
        return program

    def _check_calls(self) -> None:
        """Refuse rates or validations that can't work if device calls have a fixed length."""
        if self.total:
            check_rates(self._target, self.program, self._steps, self._rate)
        per_call = self.program.batch.device_iterations
        if self.monitor and self._target.spec.one_rate_per_call:
            interval, start = self.monitor.interval, self._steps.start
            validated = range(start - start % interval + interval, self._steps.stop, interval)
            if any((step - start) % per_call for step in validated[:2]):
                raise UserError(
                    f"{self._target.backend} makes exactly {per_call} updates a call, so from step "
                    f"{start} it cannot validate every {interval}; use --device_iterations 1, or "
                    "an --eval_steps that is a multiple of it"
                )
