"""The loop of a fine-tuning run: its steps, held-out losses and checkpoints, and its summary."""

import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from math import ceil, inf, isfinite
from pathlib import Path
from typing import Any, NamedTuple

from ... import Error
from .._adapters import save_adapter
from .._data.batches import batches
from .._data.dataset import sequences_of
from .._data.tokenizing import Example
from .._errors import Stopped
from .._export.merged import save_merged
from .._generation import Generator
from .._reporting import log, progress
from .._sampling import Sampling
from .memory import readable
from .metrics import HELD_OUT, Metrics, opened_metrics
from .run_folder import RunFolder
from .settings import Options
from .trainer import LOWER_THE_RATE, Trainer

_EVALUATIONS = 10  # in a run, by default
_SAMPLE_TOKENS, _SAMPLE_CHARACTERS = 48, 300


class Result(NamedTuple):
    """The losses are held-out, and None if nothing was held out or trained."""

    folder: Path
    loss_before: float | None
    loss_after: float | None  # of the weights in `folder`
    best_folder: Path | None = None  # with those of an earlier step, if they were better
    best_loss: float | None = None


def result_in(folder: RunFolder) -> Result:
    record = folder.record
    result = Result(folder.path, record["held_out_loss_before"], record["held_out_loss_after"])
    if best := record.get("best"):
        return result._replace(best_folder=folder.best, best_loss=best["held_out_loss"])
    return result


class Run:
    def __init__(
        self, trainer: Trainer, tokenizer: Any, folder: RunFolder, options: Options, is_chat: bool
    ) -> None:
        self._trainer, self._tokenizer, self._folder = trainer, tokenizer, folder
        self._options, self._is_chat = options, is_chat
        self._ranks, self._steps = trainer.ranks, trainer.settings.steps or 0
        self._metrics: Metrics | None = None  # Only the first rank has them.
        self._latest: dict[str, float] = {}  # the means of the last evaluation

    def to_the_end(self, training: Sequence[Example], held_out: Sequence[Example]) -> Result:
        folder, trainer = self._folder, self._trainer
        sample = _sample(held_out)
        if start := folder.record["step"]:
            trainer.load(folder.checkpoint)
            trainer.precision = folder.record.get("precision_now", trainer.precision)
            log.info("Resuming after step %s.", f"{start:,}")
        else:
            loss = self._evaluate(held_out, 0)["loss"] if held_out else None
            if loss is not None:
                log.info("Held-out loss before: %.4f", loss)
            folder.update(held_out_loss_before=loss, answer_before=self._answer(sample))
        with ExitStack() as stack:
            if not self._ranks.rank:
                metrics = opened_metrics(
                    folder.path,
                    start,
                    folder.record["held_out_loss_before"],
                    trainer.objective.names,
                )
                self._metrics = stack.enter_context(metrics)
            loss = self._train(training, held_out, stack.enter_context(_noting_signals()))
            if start == self._steps:  # It was stopped between its last checkpoint and its end.
                loss = self._evaluate(held_out, start)["loss"] if held_out else None
                self._publish()
        if loss is None or loss <= self._best_loss:
            folder.drop_best()
        folder.update(finished=True, held_out_loss_after=loss)
        self._summarize(sample)
        return result_in(folder)

    def _train(
        self, training: Sequence[Example], held_out: Sequence[Example], signals: list[int]
    ) -> float | None:
        """Returns the last held-out loss. All ranks stop after the same step."""
        folder, settings, steps = self._folder, self._trainer.settings, self._steps
        start, saved_at, gather = folder.record["step"], time.monotonic(), self._ranks.gather
        # By default, the held-out data takes no more than about a seventh of the time.
        every = self._options.eval_every or max(
            ceil(steps / _EVALUATIONS), ceil(3 * len(held_out) / settings.batch_size)
        )
        stream, loss = batches(training, settings.batch_size, settings.seed, start), None
        form = "Step {n}/{total} |{bar}| {remaining} left{postfix}"
        with progress(
            initial=start, total=steps, bar_format=form, disable=self._ranks.rank > 0
        ) as bar:
            for step, batch in zip(range(start + 1, steps + 1), stream, strict=False):
                values = self._step(step, batch)
                if is_evaluated := bool(held_out) and (step % every == 0 or step == steps):
                    means = self._evaluate(held_out, step)
                    values |= {f"held_out_{name}": x for name, x in means.items()}
                    loss = values[HELD_OUT]
                    if step < steps and loss < self._best_loss:
                        folder.save_best(step, loss, self._save_weights)
                elif step == steps:  # Only a further loss shows what the last step has done.
                    self._evaluate(batch, step)
                if self._metrics:
                    self._metrics.add(step, values)
                speed, peak = values["tokens_per_second"], readable(values["peak_bytes"])
                bar.set_postfix_str(
                    f"loss {values['loss']:.3f}{_of_pairs(values)}, {speed:,.0f} tokens/s, {peak}",
                    refresh=False,
                )
                try:
                    bar.update()
                    if is_evaluated and step < steps:
                        log.info(
                            "Held-out loss at step %s: %.4f%s", f"{step:,}", loss, _of_pairs(means)
                        )
                finally:  # A Ctrl-C also ends a `tee` that the bar goes to, and then that raises.
                    is_due = time.monotonic() - saved_at >= 60 * self._options.checkpoint_minutes
                    if any(gather(bool(signals) or is_due or step == steps)):
                        self._save_checkpoint(step)
                        saved_at = time.monotonic()
                if folder.record["step"] == step and (noted := [*chain(*gather(signals))]):
                    bar.close()
                    log.info(
                        "Stopped and saved after step %s. The same command resumes.", f"{step:,}"
                    )
                    if loss is not None and self._best_loss < loss:
                        self._report_best()
                    log.info("To try it as it is:\n  %s", self._commands(folder.path)[0])
                    raise Stopped(noted[0])
        return loss

    def _step(self, step: int, batch: Sequence[Example]) -> dict[str, float]:
        began = time.perf_counter()
        result = self._trainer.step(step - 1, batch)
        speed = sum(len(x.tokens) for x in sequences_of(batch)) / (time.perf_counter() - began)
        peak = self._trainer.model.compute.stats().peak_bytes
        return dict(result, tokens_per_second=speed, peak_bytes=peak)

    def _evaluate(self, examples: Sequence[Example], step: int) -> dict[str, float]:
        self._latest = self._trainer.evaluate(examples)
        if isfinite(loss := self._latest["loss"]):
            return self._latest
        if step:
            raise Error(f"after step {step:,} the loss is {loss}. {LOWER_THE_RATE}")
        raise Error(f"before any training the loss is {loss}, so the model's weights are damaged")

    @property
    def _best_loss(self) -> float:
        best = self._folder.record.get("best")
        return float(best["held_out_loss"]) if best else inf

    def _save_weights(self, folder: Path) -> None:
        if self._trainer.settings.full:
            save_merged(self._trainer.model, self._tokenizer, folder)
        else:
            save_adapter(self._trainer.model, folder)

    def _save_checkpoint(self, step: int) -> None:
        def save(folder: Path) -> None:
            self._trainer.save(folder)
            if not self._trainer.settings.full:
                self._save_weights(folder)

        if self._metrics:
            self._metrics.sync()
        self._folder.save_checkpoint(step, save, precision_now=self._trainer.precision)
        self._publish()

    def _publish(self) -> None:
        """Writes the weights and the plot to the run's folder, so it can be used at any time."""
        if not self._ranks.rank:
            self._save_weights(self._folder.path)
        if self._metrics:
            self._metrics.plot()

    def _answer(self, sample: Example | None) -> str | None:
        if sample is None or self._ranks.rank:
            return None
        prompt, expected = _prompt_and_answer(sample)
        sampling = Sampling(max_tokens=min(_SAMPLE_TOKENS, 2 * len(expected)))
        return Generator(self._trainer.model, self._tokenizer, sampling).text(prompt, self._is_chat)

    def _summarize(self, sample: Example | None) -> None:
        folder, result = self._folder, result_in(self._folder)
        peak = readable(self._trainer.model.compute.stats().peak_bytes)
        if result.loss_after is not None and result.loss_before is not None:
            log.info("Held-out loss after: %.4f%s", result.loss_after, _of_pairs(self._latest))
            if result.loss_after > result.loss_before:
                log.warning(
                    "That is worse than before. Try fewer steps, or a lower --learning-rate."
                )
        if result.best_folder:
            self._report_best()
        if sample is not None and not self._ranks.rank:
            prompt, expected = (
                self._tokenizer.decode(x, skip_special_tokens=True)
                for x in _prompt_and_answer(sample)
            )
            if len(prompt) > _SAMPLE_CHARACTERS:
                prompt = f"...{prompt[-_SAMPLE_CHARACTERS:]}"
            if len(expected) > _SAMPLE_CHARACTERS:
                expected = f"{expected[:_SAMPLE_CHARACTERS]}..."
            texts = {
                "Prompt": prompt,
                "Expected": expected,
                "Before": folder.record.get("answer_before"),
                "After": self._answer(sample),
            }
            lines = (f"\n  {name + ':':10}{x!r}" for name, x in texts.items() if x is not None)
            log.info("One held-out example:%s", "".join(lines))
        log.info("Peak memory: %s. The result is in %s.", peak, folder.path)
        log.info(
            "Next, try it, or export it for llama.cpp and Ollama:\n  %s\n  %s",
            *self._commands(
                folder.best if self._best_loss < (result.loss_before or 0) else folder.path
            ),
        )

    def _report_best(self) -> None:
        step = f"{self._folder.record['best']['step']:,}"
        log.info(
            "It was better at step %s, with %.4f. That is kept too, in %s.",
            step,
            self._best_loss,
            self._folder.best,
        )

    def _commands(self, folder: Path) -> tuple[str, str]:
        name = f'"{folder}"' if sys.platform == "win32" else shlex.quote(str(folder))
        trying = (
            f"vkcompute chat {name}"
            if self._is_chat
            else f'vkcompute generate {name} "Some text" --raw'
        )
        return trying, f"vkcompute export {name} --out model.gguf"


def _of_pairs(means: dict[str, float]) -> str:
    """What DPO shows after a loss."""
    return (
        f", margin {means['margin']:.3f}, accuracy {means['accuracy']:.0%}"
        if "margin" in means
        else ""
    )


def _prompt_and_answer(example: Example) -> tuple[list[int], list[int]]:
    """The tokens of its first turn. Of a text that is all targets, the prompt is the start."""
    is_target = example.is_target.tolist()
    start = is_target.index(True) or min(len(is_target) // 2, _SAMPLE_TOKENS)
    stop = [*is_target, False].index(False, start)
    return example.tokens[:start].tolist(), example.tokens[start:stop].tolist()


def _sample(held_out: Sequence[Example]) -> Example | None:
    """The held-out example of median length, to show the model's answer before and after."""
    return sorted(held_out, key=lambda x: len(x.tokens))[len(held_out) // 2] if held_out else None


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """A request to stop is only noted, so that the step can end. A second Ctrl-C raises."""
    signals: list[int] = []

    def note(number: int, frame: Any) -> None:
        if signals and number == signal.SIGINT:
            raise KeyboardInterrupt
        signals.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as by nohup
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        numbers = []
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
