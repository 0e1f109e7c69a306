"""Fine-tune a language model with Hugging Face's Trainer, beside torch's AdamW.

Our runs stop halfway and resume from a checkpoint. The text is the manual that comes with Python.
It needs: pip install ".[fast,torch]" transformers accelerate
"""

import argparse
import tempfile
from functools import partial
from pydoc_data.topics import topics

import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

import vkcompute.torch


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def train(load_model, make_optimizer, rows, steps, stop_at=None):
    """Returns the loss of each step, and the optimizer."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=2,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        for resuming in (False, True) if stop_at else [False]:
            model = load_model()
            optimizer = make_optimizer(model.parameters(), lr=1e-4)
            callbacks = [] if resuming else [StopAt(stop_at)]
            trainer = Trainer(
                model,
                arguments,
                train_dataset=data,
                optimizers=(optimizer, None),
                callbacks=callbacks,
            )
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train(resume_from_checkpoint=resuming)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], optimizer


def compare(load_model, rows, steps, device=None):
    """Prints and returns the losses of torch's AdamW, and of ours with each kind of state."""
    losses = {"torch": train(load_model, torch.optim.AdamW, rows, steps)[0]}
    sizes = {}
    for state_dtype in ("float32", "int8"):
        ours = partial(vkcompute.torch.AdamW, state_dtype=state_dtype, device=device)
        losses[state_dtype], optimizer = train(load_model, ours, rows, steps, stop_at=steps // 2)
        sizes[state_dtype], name = optimizer.state_nbytes / 1e6, optimizer.compute.name
        del optimizer
    print("step" + "".join(f"{name:>10}" for name in losses))
    for step, row in enumerate(zip(*losses.values(), strict=True), 1):
        print(f"{step:4}" + "".join(f"{loss:10.4f}" for loss in row))
    print(
        f"On {name}, int8 state takes {sizes['int8']:.1f} MB instead of {sizes['float32']:.1f} MB."
    )
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--device")
    parser.add_argument("--steps", type=int, default=20)
    given = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    tokens = torch.tensor(tokenizer("".join(topics.values()))["input_ids"])
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, given.model)
    compare(load, tokens.unfold(0, 64, 64), given.steps, given.device)
