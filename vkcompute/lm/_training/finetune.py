"""`finetune`: from its arguments to a run that is checked, planned and ready to start."""

from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from ... import nn
from .._data.batches import bucket
from .._data.dataset import Reading, digest, marked
from .._data.sources import Data
from .._data.tokenizing import Tokenizing
from .._errors import InputError
from .._files import Location, fingerprint
from .._loading import fill, is_stored_in_nf4, load_tokenizer, outline_with_adapter, output_columns
from .._machine import Machine, fastest, machine_among
from .._models.lora import (
    OUTPUT_LAYER,
    install,
    target_layers,
    untrained,
)
from .._reporting import log
from .._weight_files import weight_files
from . import format_1
from .examples import prepare_examples
from .memory import Memory
from .ranks import Ranks
from .reference import score_reference
from .run import Result, Run, result_in
from .run_folder import RunFolder
from .settings import Options, Plan, Settings, flag, given_settings, part_of
from .trainer import Trainer, frozen_dtype

_LORA_RATE, _FULL_RATE = 2e-4, 2e-5
_DPO_LORA_RATE, _DPO_FULL_RATE = 1e-5, 1e-6
_BETA = 0.1
_DATA, _WEIGHTS, _ADAPTER = "the data's digest", "the weights' digest", "the first adapter's digest"
_SHOWN_CHARACTERS = 1000  # at each end of an example


def finetune(
    model: Location | None = None,
    data: Data | None = None,
    out: Location | None = None,
    *,
    config: Location | None = None,
    **settings: Any,
) -> Result:
    """Train a model on data, and save the result in the folder `out`. The same call resumes.

    The keywords are the flags of `vkcompute finetune`, such as `steps=100` or `held_out=rows`. They
    override those in the file `config`. Ctrl-C saves, and then raises `KeyboardInterrupt`.
    """
    given, ranks = given_settings(dict(settings, model=model, data=data, out=out), config), Ranks()
    with ranks.together():
        return _Job(given, ranks).carry_out()


class _Job:
    """Making one checks the data and the folder. That needs no weights, and writes nothing."""

    def __init__(self, given: dict[str, Any], ranks: Ranks) -> None:
        self._ranks, options = ranks, part_of(given, Options)
        self._options: Options = options
        if given.get("minimize") and ranks.count > 1:
            raise InputError(
                "--minimize applies gradients before ranks could average them; use one process"
            )
        ranks.require_same({flag(x): given.get(x) for x in ("precision", "dry_run", "eval_every")})
        self._compute, out = fastest(options.device), Path(options.out or "").expanduser()
        self._model, self._adapter = outline_with_adapter(options.model, options.adapter)
        self._tokenizer = load_tokenizer(self._model)
        if self._adapter is not None:
            self._adapter.change_tokenizer(self._model, self._tokenizer)
        settings = self._with_adapters_settings(given)
        record = ranks.from_first(lambda: RunFolder.read_record(out if options.out else None))
        self._folder = RunFolder(out, record, writes=not ranks.rank)
        self._is_format_1 = record["vkcompute_run"] == 1
        self._examples = prepare_examples(
            self._model,
            self._tokenizer,
            options,
            part_of(given, Reading),
            settings.seed,
            self._is_format_1,
        )
        rate = _FULL_RATE if settings.full else _LORA_RATE
        if self._examples.are_pairs:
            if given.get("dropout"):
                raise InputError("DPO takes no --dropout, whose noise would swamp its margins")
            settings = settings._replace(beta=settings.beta or _BETA)
            rate = _DPO_FULL_RATE if settings.full else _DPO_LORA_RATE
        elif settings.beta is not None:
            raise InputError("--beta is for DPO, and the data has no chosen and rejected answers")
        size = min(settings.batch_size, len(self._examples.training))
        steps_in_an_epoch = ceil(len(self._examples.training) / size)
        self._settings = settings._replace(
            steps=settings.steps or ceil(settings.epochs * steps_in_an_epoch),
            batch_size=size,
            max_length=self._examples.max_length,
            learning_rate=settings.learning_rate or rate,
        )
        self._check_identity(counts_epochs="steps" not in given)
        if record.get("adapts_output"):
            self._adapt_output()

    def _with_adapters_settings(self, given: dict[str, Any]) -> Settings:
        stored: dict[str, Any] = {}
        if self._adapter is not None:
            if given.get("full"):
                raise InputError("--full cannot go on from an adapter; merge that first")
            stored = self._adapter.settings()
            for name in ("rank", "alpha", "dropout"):
                if given.get(name, stored[name]) != stored[name]:
                    raise InputError(
                        f"the adapter has {flag(name)} {stored[name]}, which cannot change"
                    )
            targets = target_layers(self._model, part_of(stored | given, Settings).target_names)
            if ",".join(sorted(targets)) != stored["targets"]:
                raise InputError("the adapter has other --targets, which cannot change")
            given = given | dict(targets=stored["targets"])
        if is_stored_in_nf4(self._model):
            if given.get("full"):
                raise InputError("the model is stored in 4 bits; --full needs its 16-bit original")
            stored["quantize"] = "nf4"
        settings: Settings = part_of(stored | given, Settings)
        return settings._replace(quantize=None) if settings.quantize == "none" else settings

    def _check_identity(self, counts_epochs: bool) -> None:
        """A run's identity is all that decides its result. Only one with the same is resumed."""
        folder, identity = self._folder, {flag(k): x for k, x in self._settings._asdict().items()}
        del identity["--epochs"]
        identity[_ADAPTER] = fingerprint([self._adapter.weights]) if self._adapter else None
        identity[_DATA] = digest(self._examples.training) + digest(self._examples.held_out)
        # It comes last, since it may follow from the rest.
        identity["--steps"] = identity.pop("--steps")
        self._ranks.require_same(identity)  # Each machine may have the model in another folder.
        self._identity = identity = {"model": self._model.source, **identity}
        if not folder.record["step"]:
            return
        earlier = folder.record["identity"]
        may_differ = not self._examples.has_known_digest and not folder.record["finished"]
        if may_differ and earlier[_DATA] != identity[_DATA]:
            log.warning(
                "An earlier release began this run, and made other tokens of rows like these. So "
                "whether the data has changed cannot be checked. The run goes on with it as it is."
            )
            earlier = earlier | {_DATA: identity[_DATA]}
            if counts_epochs:
                self._settings = self._settings._replace(steps=earlier["--steps"])
                identity["--steps"] = earlier["--steps"]
        for name, value in identity.items():
            if name != "model" or not self._ranks.rank:
                folder.require_same(name, earlier.get(name), value)

    def carry_out(self) -> Result:
        folder, options, ranks = self._folder, self._options, self._ranks
        if ranks.from_first(self._is_finished):
            log.info("This run has already finished. The result is in %s.", folder.path)
            if not options.dry_run:
                folder.tidy()
            return result_in(folder)
        names = ranks.gather(self._compute.name)
        log.info("Device%s: %s", "s" if len(names) > 1 else "", ", ".join(names))
        machine = machine_among(ranks, self._compute, options.max_memory, self._precision())
        if options.dry_run:
            self._show_example()
        plan = self._plan(machine)
        if options.dry_run:
            return Result(folder.path, None, None)
        with folder.opened():
            weights = self._check_weights()
            if self._adapter is not None:
                self._adapter.check_base_weights(weight_files(self._model.source))
            ranks.require_same({_WEIGHTS: weights})
            changes: dict[str, Any] = dict(weights=weights)
            if not folder.record["step"]:
                folder.drop_best()  # of an attempt that ended before its first checkpoint
                changes["identity"] = self._identity
                if self._has_untrained_end():
                    log.warning(
                        "The model has never learnt the token that ends an answer, and cannot tell "
                        "it from others. So LoRA also targets the output layer."
                    )
                    changes["adapts_output"] = True
                    self._adapt_output()
                    plan = self._plan(machine)
            self._note_changes(machine, plan)
            folder.update(
                **changes,
                ranks=machine.ranks,
                plan=plan._asdict(),
                device=machine.compute.name,
                precision=machine.precision,
            )
            trainer = self._trainer(machine, plan)
            if self._examples.are_pairs:
                score_reference(trainer, folder, self._examples.training, self._examples.held_out)
            run = Run(trainer, self._tokenizer, folder, options, self._examples.is_chat)
            return run.to_the_end(self._examples.training, self._examples.held_out)

    def _is_finished(self) -> bool:
        folder = self._folder
        if not folder.record["finished"]:
            return False
        if not folder.has_result:
            raise InputError(f"the run in {folder.path} has lost its result; use another --out")
        if Path(self._model.source).is_dir():
            self._check_weights()
        return True

    def _check_weights(self) -> str:
        """Refuses other weights than the run began with. Returns their digest."""
        found = fingerprint(weight_files(self._model.source))
        self._folder.require_same(_WEIGHTS, self._folder.record.get("weights", found), found)
        return found

    def _precision(self) -> str | None:
        """None leaves it to the device. A run that resumes keeps its own."""
        record, given = self._folder.record, self._options.precision
        earlier = format_1.precision(record) if self._is_format_1 else record.get("precision")
        if earlier and given not in (None, earlier):
            raise InputError(
                f"the run in {self._folder.path} has another --precision; to change it, use "
                "another --out"
            )
        return earlier or given or ("float32" if self._settings.minimize else None)

    def _show_example(self) -> None:
        texts = [marked(x, self._tokenizer) for x in self._examples.training[0].sequences]
        for index, text in enumerate(texts):
            if len(text) > 3 * _SHOWN_CHARACTERS:
                text = f"{text[:_SHOWN_CHARACTERS]}\n[...]\n{text[-_SHOWN_CHARACTERS:]}"
            what = (
                "Its rejected answer"
                if index
                else "The first example, with what is learnt between « and »"
            )
            log.info("%s:\n\n%s\n", what, text)

    def _plan(self, machine: Machine) -> Plan:
        """Chooses the plan, reports it with its memory, and raises if that is too much."""
        settings, record = self._settings, self._folder.record
        lengths = {
            bucket(n, self._examples.max_length)
            for n in {x.length for x in self._examples.training + self._examples.held_out}
        }
        packs = (
            self._adapter.packed_scales
            if self._adapter and self._adapter.quantize == settings.quantize
            else None
        )
        memory = Memory(self._model, settings, machine, lengths)
        earlier = Plan(**record["plan"]) if "plan" in record else None
        plan = memory.plan(self._options.gradient_checkpointing, earlier, packs)
        plans = self._ranks.gather(plan)
        plan = plan._replace(  # The ranks' weights would drift apart if these differed.
            packed_scales=any(x.packed_scales for x in plans),
            int8_state=any(x.int8_state for x in plans),
        )
        kind = "All weights" if settings.full else f"LoRA of rank {settings.rank}"
        kind += " on 4-bit weights" if settings.quantize else ""
        kind += f", by DPO with beta {settings.beta}" if settings.beta else ""
        unit = "pairs" if settings.beta else "examples"
        shared = f" over {machine.ranks} ranks" if machine.ranks > 1 else ""
        lines = [
            f"{kind}: {settings.steps:,} steps of {settings.batch_size} {unit}{shared}, "
            f"with {len(self._examples.held_out):,} held out."
        ]
        precision = record.get("precision_now", machine.precision)
        log.info("%s", "\n".join([*lines, *memory.describe(plan, precision, plan == earlier)]))
        memory.check(plan)
        return plan

    def _has_untrained_end(self) -> bool:
        """In some base models, the tokens that pre-training never met have nearly one output row.

        No change in the blocks can then make one of them likelier than the others.
        """
        settings, ends = self._settings, Tokenizing(self._tokenizer).ends(self._examples.is_chat)
        if (
            settings.full
            or settings.beta
            or not ends
            or OUTPUT_LAYER in target_layers(self._model, settings.target_names)
        ):
            return False
        rows = output_columns(self._model, 128).astype(np.float32)
        distances = np.delete(np.linalg.norm(rows - rows[ends[0]], axis=1), ends[0])
        return bool(distances.min() < 0.1 * np.percentile(distances, 75))

    def _adapt_output(self) -> None:
        self._settings = self._settings._replace(targets=f"{self._settings.targets},{OUTPUT_LAYER}")

    def _note_changes(self, machine: Machine, plan: Plan) -> None:
        if (record := self._folder.record)["step"]:
            for what, earlier, now in [
                ("number of ranks", record.get("ranks", 1), machine.ranks),
                ("plan", Plan(**record["plan"]), plan),
                ("device", record["device"], machine.compute.name),
            ]:
                if earlier != now:
                    log.warning("The %s has changed, so the result will differ slightly too.", what)
                    break

    def _trainer(self, machine: Machine, plan: Plan) -> Trainer:
        model, settings = self._model, self._settings
        machine.compute.reset_peak()
        dtype = frozen_dtype(settings, machine.precision)
        rows = plan.micro_batch_tokens if plan.embedding_on_host else None
        fill(model, machine.compute, settings.quantize, dtype, plan.packed_scales, rows)
        nn.manual_seed(settings.seed << 32)
        if not settings.full:
            layers = target_layers(model, settings.target_names)
            adapted = self._adapter.layers_for(model) if self._adapter else {}
            others = {name: layer for name, layer in layers.items() if name not in adapted}
            install(
                model, adapted | untrained(others, settings.rank, settings.alpha, settings.dropout)
            )
        return Trainer(model, settings, plan, machine.precision, self._ranks)
