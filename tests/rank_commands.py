"""Each rank runs several commands for test_distributed.py, which spares starting torch for each.

The argument is a JSON list with, for each command, each rank's arguments and what befalls it.
"""

import json
import os
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from vkcompute._cli.main import main
from vkcompute.lm._training import Trainer

RANK = int(os.environ["RANK"])
FATES = dict(stopped=lambda: signal.raise_signal(signal.SIGINT), killed=lambda: os._exit(9))


def run(arguments, fate=None, at_step=None):
    def step(self, number, examples, real=Trainer.step):
        if number + 1 == at_step:
            FATES[fate]()
        return real(self, number, examples)

    with mock.patch.object(Trainer, "step", step):
        return main(arguments)


signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Or torchrun might end it before it has reported.
for index, by_rank in enumerate(json.loads(sys.argv[1])):
    with Path(f"{index}-{RANK}.log").open("w") as log, redirect_stdout(log), redirect_stderr(log):
        print("Status:", run(*by_rank[RANK]))
