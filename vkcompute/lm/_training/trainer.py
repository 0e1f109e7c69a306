"""The steps of a fine-tuning run, and the state that it resumes from."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np

from ... import Array, Error, Parameter, nn, no_grad, optim
from ...optim import schedules
from .._data.tokenizing import Example
from .._files import write_tensors
from .._models.causal_lm import CausalLM
from .._reporting import log
from .objectives import Preference, objective_of
from .ranks import Ranks
from .settings import Plan, Settings

_WARM_UP_SHARE, _LAST_RATE_SHARE = 0.05, 0.1
LOWER_THE_RATE = "Try a lower --learning-rate, with another --out."
_WEIGHTS, _OPTIMIZER = "weights.safetensors", "optimizer.safetensors"


def _schedule(peak: float, steps: int) -> Any:
    warm_up = int(_WARM_UP_SHARE * steps)
    decay = schedules.cosine(peak, steps - warm_up, _LAST_RATE_SHARE * peak)
    return schedules.warmup(decay, warm_up, peak / (1 + warm_up)) if warm_up else decay


def frozen_dtype(settings: Settings, precision: str) -> str | None:
    """For frozen matrices. Autocast would round them to this anyway, at each use."""
    return None if settings.full or precision == "float32" else precision


def state_dtype(settings: Settings, plan: Plan) -> str:
    return "int8" if settings.full or plan.int8_state else "float32"


def prepare(model: CausalLM, settings: Settings, plan: Plan) -> dict[str, Parameter]:
    """Makes the model ready for steps. Returns the parameters that they train."""
    model.gradient_checkpointing = plan.gradient_checkpointing
    model.blocks_per_checkpoint = plan.blocks_per_checkpoint
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    # With these, a step's first micro-batch needs no recording of its own.
    for parameter in () if settings.minimize else trained.values():
        parameter.grad = model.compute.zeros(parameter.shape)
    return trained


class Trainer:
    """In float16, a step that overflows is taken again: with a lower loss scale, or in bfloat16."""

    def __init__(
        self, model: CausalLM, settings: Settings, plan: Plan, precision: str, ranks: Ranks
    ) -> None:
        """The settings have no defaults left to fill in."""
        assert settings.steps and settings.learning_rate and settings.max_length
        self.model, self.settings, self.precision = model, settings, precision
        self.objective = objective_of(settings)
        self.ranks, share_size = ranks, settings.share_size(ranks.count)
        self._batch_limits = share_size, plan.micro_batch_tokens, settings.max_length
        self._parameters = prepare(model, settings, plan)
        self._average_gradients = ranks.data_parallel(self._parameters)
        self._minimizes = settings.minimize
        options: dict[str, Any] = dict(max_tensor_grad_norm=1.0)
        if not settings.minimize:
            options = dict(max_grad_norm=1.0, clear_grad=True, skip_nonfinite=True)
        self._optimizer = optim.AdamW(
            self._parameters,
            _schedule(settings.learning_rate, settings.steps),
            weight_decay=0,
            grad_scale=schedules.LossScale(4096, interval=200) if precision == "float16" else 1.0,
            state_dtype=state_dtype(settings, plan),
            seed=settings.seed,
            **options,
        )
        self._add_gradients: Any = None

    def _captured(self) -> Any:
        def add_gradients(factor: Any, *arrays: Any) -> tuple[Array, ...]:
            sums = self.objective.sums(self.model, self.precision, *arrays)
            if self._minimizes:  # Then the plan has made the whole batch one micro-batch.
                self._optimizer.minimize(sums[0] * factor)
            else:
                sums[0].backward(factor)
            return sums

        return self.model.compute.capture(add_gradients, static=True)

    def _micro_batches(self, examples: Sequence[Example]) -> Iterator[tuple[Any, ...]]:
        """Those of this rank, which may have none."""
        own = self.ranks.share_of(examples)
        for arrays in self.objective.micro_batches(own, *self._batch_limits):
            self.model.page_in(arrays[0])
            yield arrays

    def _means(self, sums: Sequence[Sequence[Array]], count: int) -> dict[str, float]:
        """From the sums of this rank's micro-batches."""
        names = self.objective.names
        of_ranks = self.ranks.gather([sum(float(x[i]) for x in sums) for i in range(len(names))])
        return {name: sum(x[i] for x in of_ranks) / count for i, name in enumerate(names)}

    def _leave_float16(self) -> None:
        log.warning(
            "This model's values overflow float16, so the run goes on in bfloat16, which is slower "
            "on some devices."
        )
        self.precision, self._add_gradients = "bfloat16", None

    def step(self, number: int, examples: Sequence[Example]) -> dict[str, float]:
        """Returns the objective's means, the learning rate and the gradient's norm."""
        while True:
            result, loss_scale = self._attempt(number, examples)
            loss, grad_norm = result["loss"], result["grad_norm"]
            if isfinite(loss) and isfinite(grad_norm):
                return result
            if self.precision != "float16":
                raise Error(
                    f"step {number + 1} has a loss of {loss} and a gradient norm of "
                    f"{grad_norm}. {LOWER_THE_RATE}"
                )
            # The optimizer has skipped it and lowered the scale, which helps only the gradients.
            if not isfinite(loss) or loss_scale <= 1:
                self._leave_float16()

    def _attempt(self, number: int, examples: Sequence[Example]) -> tuple[dict[str, float], float]:
        if self._add_gradients is None:
            self._add_gradients = self._captured()
            self.model.train(self.objective.uses_dropout)
        # Each step has its own seed, so that a resumed run makes the same choices in dropout.
        nn.manual_seed((self.settings.seed << 32) | (number + 1))
        scheduled, count = self._optimizer.settings(), self.objective.count(examples)
        factor = np.float32(scheduled["grad_scale"] * self.ranks.count / count)
        sums = [self._add_gradients(factor, *own) for own in self._micro_batches(examples)]
        if not self._minimizes:
            self._average_gradients()
            self._optimizer.step()
        others = dict(
            learning_rate=scheduled["lr"], grad_norm=float(self._optimizer.grad_norm or 0)
        )
        return self._means(sums, count) | others, scheduled["grad_scale"]

    def evaluate(self, examples: Sequence[Example]) -> dict[str, float]:
        """The objective's means."""
        self._add_gradients = None  # This frees the recordings' memory.
        sums_of = partial(self.objective.sums, self.model.eval(), self.precision)
        with no_grad():
            sums = [sums_of(*arrays) for arrays in self._micro_batches(examples)]
        means = self._means(sums, self.objective.count(examples))
        if not isfinite(means["loss"]) and self.precision == "float16":
            self._leave_float16()
            return self.evaluate(examples)
        return means

    def scores(self, pairs: Sequence[Example]) -> list[float]:
        """As the model is now, in the micro-batches that a step would take."""
        objective = self.objective
        assert isinstance(objective, Preference)
        found, own = dict[int, float](), self.ranks.share_of(pairs)
        places = {id(pair): place for place, pair in enumerate(pairs)}
        with no_grad():
            for group, tokens, labels in objective.pairs(own, *self._batch_limits):
                self.model.page_in(tokens)
                scores = objective.scores(self.model.eval(), self.precision, tokens, labels).numpy()
                found |= {places[id(pair)]: float(scores[i]) for i, pair in enumerate(group)}
        found = {place: x for of_rank in self.ranks.gather(found) for place, x in of_rank.items()}
        if not all(map(isfinite, found.values())) and self.precision == "float16":
            self._leave_float16()
            return self.scores(pairs)
        return [found[place] for place in range(len(pairs))]

    def save(self, folder: Path) -> None:
        write_tensors(folder / _WEIGHTS, {name: p.numpy() for name, p in self._parameters.items()})
        self._optimizer.save(folder / _OPTIMIZER)

    def load(self, folder: Path) -> None:
        """Only rank 0 reads the folder, so the machines need no shared disk."""
        ranks = self.ranks
        if not ranks.rank:
            self._read(folder)
        if ranks.count > 1:
            self._average_gradients = ranks.data_parallel(self._parameters)
            state = ranks.from_first(self._optimizer.state_dict)
            if ranks.rank:
                self._optimizer.load_state_dict(state)

    def _read(self, folder: Path) -> None:
        self._optimizer.load(folder / _OPTIMIZER)
        missing, unexpected = self.model.load(folder / _WEIGHTS, strict=False)
        if wrong := [*unexpected, *(name for name in missing if name in self._parameters)]:
            raise Error(f"{folder / _WEIGHTS} does not fit this run, as {wrong[0]} shows")
