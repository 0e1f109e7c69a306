"""`vkcompute finetune`, from the data to the saved result."""

import hashlib
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from math import ceil
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .. import nn
from ._adapters import save_adapter
from ._batches import batches, bucket, micro_batch_rows
from ._chat import PLAIN_TEMPLATE, Example
from ._dataset import Dataset, digest, joined
from ._errors import InputError
from ._loading import fill, load_tokenizer, outline, weight_files
from ._lora import add_lora
from ._memory import Memory, readable
from ._merging import save_merged
from ._ranks import Ranks
from ._rows import PLAIN_SUFFIXES
from ._run_folder import RunFolder, UnwrittenFolder
from ._settings import Machine, Plan, Settings
from ._training import Trainer, frozen_dtype

_MAX_LENGTH, _PASSAGE_LENGTH = 2048, 512
_LORA_RATE, _FULL_RATE = 2e-4, 2e-5


class Finetuning:
    """Making one checks the data and the folder. That needs no weights, and writes nothing."""

    def __init__(
        self,
        source: str,
        data: Path,
        held_out: Path | None,
        out: Path,
        settings: Settings,
        ranks: Ranks,
    ) -> None:
        self._model, self._ranks = outline(source), ranks
        self._tokenizer, longest = load_tokenizer(self._model), self._model.dimensions.longest
        is_plain = data.suffix.lower() in PLAIN_SUFFIXES
        length = settings.max_length or min(longest, _PASSAGE_LENGTH if is_plain else _MAX_LENGTH)
        if length > longest:
            raise InputError(f"--max-length is {length:,}, and the model takes up to {longest:,}")
        self._training, self._held_out = self._read(data, held_out, length, settings.seed)
        size = min(settings.batch_size, len(self._training))
        self._steps = settings.steps or ceil(settings.epochs * ceil(len(self._training) / size))
        self._settings = settings._replace(
            steps=self._steps,
            batch_size=size,
            max_length=length,
            learning_rate=settings.learning_rate or (_FULL_RATE if settings.full else _LORA_RATE),
        )
        self._lengths = {bucket(len(x.tokens), length) for x in self._training + self._held_out}
        own = {f"--{k.replace('_', '-')}": x for k, x in self._settings._asdict().items()}
        del own["--epochs"]
        steps = {"--steps": own.pop("--steps")}  # It comes last, since it may follow from the rest.
        data_digest = digest(self._training) + digest(self._held_out)
        identity = {**own, "the data's digest": data_digest, **steps}
        ranks.require_same(identity)  # Each machine may have the model in another folder.
        if not ranks.rank:
            self._folder = RunFolder(out, {"model": self._model.source, **identity})
        record = ranks.from_first(lambda: self._folder.record)
        if ranks.rank:
            self._folder = UnwrittenFolder(out, record)

    def _read(
        self, data: Path, held_out: Path | None, length: int, seed: int
    ) -> tuple[list[Example], list[Example]]:
        sets = [Dataset(path, self._tokenizer, length) for path in (data, held_out) if path]
        for own in sets:
            print(own.summary(), *own.notes(), sep="\n  ")
        if held_out:
            seen = {x.tokens.tobytes() for x in joined(sets[0].rows)}
            if both := sum(x.tokens.tobytes() in seen for x in joined(sets[1].rows)):
                print(f"  Also in the training data, so not really held out: {both:,} examples.")
        highest = max(x.tokens.max() for own in sets for x in joined(own.rows))
        if highest >= self._model.config.vocab_size:
            raise InputError(f"the tokenizer gives token {highest}, which the model does not have")
        if sets[0].uses_chat_template and not self._tokenizer.chat_template:
            print("The model has no chat template, so it gets a plain one, which is saved with it.")
            self._model.chat_template = self._tokenizer.chat_template = PLAIN_TEMPLATE
        return (joined(sets[0].rows), joined(sets[1].rows)) if held_out else sets[0].split(seed)

    def is_finished(self) -> bool:
        return self._ranks.from_first(self._has_its_result)

    def _has_its_result(self) -> bool:
        folder = self._folder
        if not folder.record["finished"]:
            return False
        if not any(folder.path.glob("*.safetensors")):
            raise InputError(f"the run in {folder.path} has lost its result; use another --out")
        if Path(self._model.source).is_dir():
            self._check_weights()
        return True

    def _check_weights(self) -> str:
        """Returns their digest."""
        now = _fingerprint(weight_files(self._model.source))
        self._folder.require_same(
            "the weights' digest", self._folder.record.get("weights", now), now
        )
        return now

    def earlier_precision(self) -> str | None:
        """That with which the run that it resumes has started."""
        record = self._folder.record
        if "float16" in record:  # Earlier releases wrote this in the place of the name.
            return "float16" if record["float16"] else "float32"
        return record.get("precision")

    def plan(self, machine: Machine, must_checkpoint: bool) -> Plan:
        """Prints it, with its memory, and raises if that is too much."""
        settings, record, ranks = self._settings, self._folder.record, machine.ranks
        memory = Memory(self._model, settings, machine, self._lengths)
        plan = memory.plan(must_checkpoint, Plan(**record["plan"]) if "plan" in record else None)
        plans = self._ranks.gather(plan)
        plan = plan._replace(  # The ranks' weights would drift apart if these differed.
            packed_scales=any(x.packed_scales for x in plans),
            int8_state=any(x.int8_state for x in plans),
        )
        longest, size = max(self._lengths), memory.estimate(plan)
        rows = micro_batch_rows(settings.share_size(ranks), longest, plan.micro_batch_tokens)
        now = record.get("precision_now", machine.precision)
        precision = "" if now == "float32" else f", in {now}"
        reason = "As before" if plan._asdict() == record.get("plan") else "To fit"
        savings = f"{reason}, it {_listed(plan.savings())}.\n" if plan.savings() else ""
        kind = "All weights" if settings.full else f"LoRA of rank {settings.rank}"
        print(
            f"{kind}{' on 4-bit weights' * bool(settings.quantize)}: {self._steps:,} steps of "
            f"{settings.batch_size} examples{f' over {ranks} ranks' * (ranks > 1)}, with "
            f"{len(self._held_out):,} held out.\n"
            f"The longest micro-batch is {rows} x {longest:,} tokens"
            f"{', with gradient checkpointing' * plan.gradient_checkpointing}"
            f"{precision}.\n{savings}"
            f"Memory needed: {readable(size.total)} of {readable(machine.memory)} (weights "
            f"{readable(size.weights)}, gradients and optimizer "
            f"{readable(size.gradients_and_state)}, activations {readable(size.activations)}).",
            flush=True,
        )
        memory.check(plan)
        return plan

    def run(self, machine: Machine, plan: Plan, checkpoint_seconds: float) -> int:
        """Returns 0, or the number of the signal that stopped it."""
        folder, model = self._folder, self._model
        with folder.opened():
            trainer = self._trainer(machine, plan)
            if start := folder.record["step"]:
                trainer.load(folder.checkpoint)
                trainer.precision = folder.record.get("precision_now", machine.precision)
                print(f"Resuming after step {start:,}.")
            else:
                folder.update(held_out_loss_before=self._held_out_loss(trainer, "before"))
            how = dict(ranks=machine.ranks, plan=plan._asdict(), device=machine.compute.name)
            before = {"ranks": 1} | folder.record
            before["plan"] = Plan._field_defaults | folder.record.get("plan", {})
            if start and (changed := [name for name in how if before[name] != how[name]]):
                what = changed[0].replace("ranks", "number of ranks")
                print(f"The {what} has changed, so the result will differ slightly too.")
            folder.update(**how, precision=machine.precision)
            with _noting_signals() as signals:
                stopped_by = self._train(trainer, checkpoint_seconds, signals)
            losses = {0: folder.record["held_out_loss_before"]}
            if not stopped_by:
                losses[self._steps] = self._held_out_loss(trainer, "after")
                self._ranks.from_first(self._save_result)
                folder.update(finished=True, held_out_loss_after=losses[self._steps])
            folder.plot(losses if self._held_out else {})
        if stopped_by:
            print(
                f"Stopped and saved after step {folder.record['step']:,}. The same command resumes."
            )
            return stopped_by
        peak = readable(model.compute.stats().peak_bytes)
        print(f"Peak memory: {peak}. The result is in {folder.path}.")
        return 0

    def _save_result(self) -> None:
        if self._settings.full:
            save_merged(self._model, self._tokenizer, self._folder.path)
        else:
            save_adapter(self._model, self._folder.path)

    def _trainer(self, machine: Machine, plan: Plan) -> Trainer:
        model, settings, folder = self._model, self._settings, self._folder
        weights = self._check_weights()
        self._ranks.require_same({"the weights' digest": weights})
        folder.update(weights=weights)
        machine.compute.reset_peak()
        dtype = frozen_dtype(settings, machine.precision)
        rows = plan.micro_batch_tokens if plan.embedding_on_host else None
        fill(model, machine.compute, settings.quantize, dtype, plan.packed_scales, rows)
        nn.manual_seed(settings.seed << 32)
        if not settings.full:
            add_lora(model, settings.rank, settings.alpha, settings.target_names, settings.dropout)
        return Trainer(model, settings, plan, machine.precision, self._ranks)

    def _held_out_loss(self, trainer: Trainer, when: str) -> float | None:
        if not self._held_out:
            return None
        loss = trainer.mean_loss(self._held_out)
        print(f"Held-out loss {when}: {loss:.4f}", flush=True)
        return loss

    def _train(self, trainer: Trainer, checkpoint_seconds: float, signals: list[int]) -> int:
        """Returns 0, or a signal that has reached any rank. All ranks stop after the same step."""
        folder, settings, saved_at = self._folder, self._settings, time.monotonic()
        gather = self._ranks.gather
        start, interval = folder.record["step"], 0.1 if sys.stderr.isatty() else 10
        stream = batches(self._training, settings.batch_size, settings.seed, start)
        form = "Step {n}/{total} |{bar}| {remaining} left{postfix}"
        options = dict(bar_format=form, mininterval=interval, disable=self._ranks.rank > 0)
        with tqdm(initial=start, total=self._steps, **options) as bar:
            for step, batch in zip(range(start + 1, self._steps + 1), stream, strict=False):
                began = time.perf_counter()
                result = trainer.step(step - 1, batch)
                speed = sum(len(x.tokens) for x in batch) / (time.perf_counter() - began)
                peak = self._model.compute.stats().peak_bytes
                folder.log(
                    dict(result._asdict(), step=step, tokens_per_second=speed, peak_bytes=peak)
                )
                state = f"loss {result.loss:.3f}, {speed:,.0f} tokens/s, {readable(peak)}"
                bar.set_postfix_str(state, refresh=False)
                try:
                    bar.update()
                finally:  # A Ctrl-C also ends a `tee` that the bar goes to, and then that raises.
                    is_due = time.monotonic() - saved_at >= checkpoint_seconds
                    if any(gather(bool(signals) or is_due or step == self._steps)):
                        folder.save_checkpoint(step, trainer.save, precision_now=trainer.precision)
                        saved_at = time.monotonic()
                if folder.record["step"] == step and (noted := [*chain(*gather(signals))]):
                    return noted[0]
        return next(chain(*gather(signals)), 0)


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _fingerprint(paths: Sequence[Path]) -> str:
    """Of samples from all over the files, since to read them whole once more would be slow."""
    total = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for at in range(0, size, max(4096, size // 1024)):
                file.seek(at)
                total.update(file.read(4096))
    return total.hexdigest()[:16]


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
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
