"""The arguments of the `vkcompute` command, and `vkcompute info`."""

import argparse
import json
import sys
from collections.abc import Sequence

from .. import __version__
from .._array.compute import Compute, named_compute
from .._base.errors import Error, NoDeviceError
from .._engine.devices import choose, device_name
from .._engine.runtime import runtime
from .._vulkan.loader import what_to_install
from . import bench, language, selftest, tune


def _info(arguments: argparse.Namespace) -> int:
    print(f"vkcompute {__version__}")
    name = device_name(arguments.device, default="auto")
    try:
        present = [description.info for description in runtime.descriptions()]
    except NoDeviceError as error:
        if name not in ("auto", "cpu"):
            raise
        print(f"{error}\nChosen: cpu")
        return 0
    for info in present:
        print(
            f"vulkan:{info.index}  {info.name}  {info.kind}, {info.memory / 2**30:.1f} GiB, "
            f"subgroups of {info.subgroup_size}, driver {info.driver}"
        )
        for line in selftest.offer(info.features, info.matrix_shapes):
            print(" " * 9, line)
    if name == "cpu":
        print("Chosen: cpu")
    else:
        chosen = choose(name, present)
        print(f"Chosen: vulkan:{chosen.index} ({chosen.name})")
    if all(info.kind == "software" for info in present):
        print('There is only a software driver, and device="cpu" is faster than that.')
        print(f"If this machine has a GPU, its driver is missing. {what_to_install()}")
    return 0


def _run_selftest(arguments: argparse.Namespace) -> int:
    report = selftest.report(Compute(arguments.device))
    print(json.dumps(report, indent=2) if arguments.json else selftest.as_text(report))
    return 0 if report["passed"] else 1


def _run_bench(arguments: argparse.Namespace) -> int:
    compute = named_compute(arguments.device)
    report = bench.report(compute, arguments.largest, None if arguments.json else print)
    if arguments.json:
        print(json.dumps(report, indent=2))
    return 0


def _run_tune(arguments: argparse.Namespace) -> int:
    tune.run(Compute(arguments.device), arguments.seconds)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="vkcompute", description="Vulkan compute for training.")
    parser.add_argument("--version", action="version", version=f"vkcompute {__version__}")
    commands = parser.add_subparsers(title="commands")
    info = commands.add_parser("info", help="list the devices and the one chosen (the default)")
    info.add_argument("--device", help="show what this name would choose")
    info.set_defaults(run=_info)
    check = commands.add_parser("selftest", help="check every kernel against the CPU")
    check.add_argument("--device", help="the Vulkan device to check; by default the best")
    check.add_argument("--json", action="store_true", help="print the report as JSON")
    check.set_defaults(run=_run_selftest)
    timing = commands.add_parser("bench", help="time optimizer steps on a device")
    timing.add_argument("--device", help="the device to time; by default the one chosen")
    timing.add_argument("--json", action="store_true", help="print the results as JSON")
    timing.add_argument(
        "--largest",
        type=int,
        default=27,
        choices=range(10, 31),
        metavar="N",
        help="leave out workloads above 2^N elements (default 27)",
    )
    timing.set_defaults(run=_run_bench)
    tuning = commands.add_parser("tune", help="find and keep the fastest kernels for a device")
    tuning.add_argument("--device", help="the Vulkan device to tune; by default the best")
    tuning.add_argument(
        "--seconds", type=float, default=40, help="to spend on timing, besides compiling"
    )
    tuning.set_defaults(run=_run_tune)
    language.add_commands(commands)
    parser.set_defaults(run=_info, device=None)
    words = sys.argv[1:] if argv is None else argv
    if words and words[0] in commands.choices:
        # In this way a flag may also stand before an argument that can be left out.
        arguments = commands.choices[words[0]].parse_intermixed_args(words[1:])
    else:
        arguments = parser.parse_args(words)
    try:
        return int(arguments.run(arguments))
    except Error as error:
        print(f"vkcompute: {error}", file=sys.stderr)
        return 1
