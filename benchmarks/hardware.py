"""Check and time one GPU, and write a report that can be pasted into an issue.

It runs the selftest, the tests that use the device, and benchmarks beside torch on the same card.
Each part has a process and a time limit of its own, so a crash or a hang is reported too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from datetime import date
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import vkcompute as vkc

ROOT = Path(__file__).resolve().parent.parent
# Each part must have ended when this share of the whole time has passed.
SELFTEST_ENDS, TESTS_END, BENCHMARKS_END = 0.25, 0.65, 0.98
GRACE_SECONDS = 40  # for the test or the race that is under way when time runs out
MOST_FAILURES_SHOWN = 30


class Part(NamedTuple):
    passed: bool
    summary: str
    details: str = ""


def run_python(*arguments, seconds, **environment):
    """Returns the output, and what went wrong if the process failed."""
    # Files, since a pipe stays open for as long as any stray worker lives.
    log = partial(tempfile.TemporaryFile, "w+", encoding="utf-8", errors="replace")
    with log() as output, log() as errors:
        try:
            status = subprocess.run(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | dict(PYTHONIOENCODING="utf-8", PYTHONUNBUFFERED="1") | environment,
                stdout=output,
                stderr=errors,
                timeout=seconds,
            ).returncode
            trouble = f"It ended with status {status}." if status else ""
        except subprocess.TimeoutExpired:
            trouble = f"It was stopped after {seconds:.0f} s."
        output.seek(0)
        errors.seek(0)
        return output.read(), trouble and f"{trouble}\n{errors.read()[-2000:]}"


def block(text):
    return f"```text\n{text.strip()}\n```"


def selftest(device, seconds):
    output, trouble = run_python("-m", "vkcompute", "selftest", "--device", device, seconds=seconds)
    lines = [line for line in output.splitlines() if not line.startswith("ok ")]
    summary = lines[-1] if lines else "It did not finish."
    return Part(not trouble, summary, block("\n".join([*lines[:-1], trouble])))


def tests(device, seconds, pytest_arguments):
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        output, trouble = run_python(
            *("-m", "pytest", "-q", "--tb=short", "-m", "vulkan and not any_driver"),
            *("-n", "auto", "--maxprocesses", 8, "-p", "no:cacheprovider"),
            *(f"--junitxml={results}", f"--skip-after={time.time() + seconds - GRACE_SECONDS}"),
            *pytest_arguments,
            seconds=seconds,
            VKCOMPUTE_DEVICE=device,
        )
        if not results.exists():
            return Part(False, "They did not finish.", block(f"{output[-2000:]}\n{trouble}"))
        return summarize_tests([*ElementTree.parse(results).iter("testcase")], output, trouble)


def summarize_tests(cases, output, trouble):
    failures, skips = [], Counter()
    for case in cases:
        if faults := case.findall("failure") + case.findall("error"):
            message = " ".join(faults[0].get("message", "").split())
            failures.append(f"{case.get('classname')}::{case.get('name')}\n    {message[:300]}")
        else:
            skips.update(skip.get("message") for skip in case.findall("skipped"))
    passed = len(cases) - len(failures) - skips.total()
    summary = f"{passed} passed, {len(failures)} failed, {skips.total()} skipped."
    if late := skips["out of time"]:
        summary += f" For {late} of those there was no time."
    if "UNVALIDATED" in output:
        summary += " They ran without the validation layer."
    lines = failures[:MOST_FAILURES_SHOWN] + [f"{n} skipped: {why}" for why, n in skips.items()]
    if trouble and not failures:
        lines += [output[-2000:], trouble]
    return Part(passed > 0 and not trouble, summary, block("\n".join(lines)) if lines else "")


def benchmarks(device, seconds, only):
    output, trouble = run_python(
        *("benchmarks/workloads.py", "--device", device, "--only", only),
        *("--seconds", seconds - GRACE_SECONDS),
        seconds=seconds,
    )
    lines = [json.loads(line) for line in output.splitlines() if line.startswith('{"')]
    if not lines:
        return Part(False, "They did not start.", block(trouble))
    header, *races = lines
    if not header["titles"]:
        return Part(False, f"No title contains {only!r}.")
    timed = [race for race in races if "seconds" in race]
    notes = [f"{r['title']}: {r.get('error') or r['skipped']}" for r in races if r not in timed]
    notes += [f"{title}: not run" for title in header["titles"][len(races) :]]
    notes += [trouble] * bool(trouble)
    details = [
        "A time is a median, and includes the wait for the device. A ratio is that time over the "
        "first row's, so above 1 vkcompute is the faster. TF32 rounds the operands; all other "
        "rows are float32, and must give equal results.\n",
        "| Work | Contender | Time, ms | Ratio | Rate |\n|---|---|--:|--:|--:|",
        *(row for race in timed for row in rows(race)),
        *["", block("\n".join(notes))] * bool(notes),
    ]
    return Part(
        not trouble and not any("error" in race for race in races),
        f"{len(timed)} of {len(header['titles'])} were timed, beside {header['peer']}.",
        "\n".join(details),
    )


def rows(race):
    ours, (amount, unit) = race["seconds"]["vkcompute"], race["work"] or (0, "")
    for name, seconds in race["seconds"].items():
        title = race["title"] if name == "vkcompute" else ""
        rate = f"{amount / seconds / 1e9:,.1f} {unit}" if amount else ""
        cells = title, name.lstrip("~"), f"{1e3 * seconds:.3f}", f"{seconds / ours:.2f}", rate
        yield f"| {' | '.join(cells)} |"


def report(name, parts, seconds):
    lines = [
        f"# vkcompute {vkc.__version__} on {name}\n",
        f"Made on {date.today()}, in {seconds:.0f} s.\n",
        "| Part | Result | Summary |\n|---|---|---|",
    ]
    for title, (passed, summary, _) in parts.items():
        lines.append(f"| {title} | {'passed' if passed else '**FAILED**'} | {summary} |")
    lines += [f"\n## {title}\n\n{part.details}" for title, part in parts.items() if part.details]
    # The report is meant to be published, and tracebacks name the user's folders.
    return "\n".join(lines).replace(str(ROOT), ".").replace(str(Path.home()), "~") + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--device", help="the Vulkan device; by default the best")
    parser.add_argument("--out", type=Path, default=Path("hardware-report.md"))
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for the whole run")
    parser.add_argument("--only", default="", help="time only the work whose title contains this")
    arguments, pytest_arguments = parser.parse_known_args()
    if not arguments.minutes >= 4:
        parser.error("--minutes must be at least 4")
    folder = arguments.out.parent
    if arguments.out.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
        parser.error(f"--out must be a file in a folder that can be written, not {arguments.out}")
    try:
        gpu = vkc.Compute(arguments.device)
    except vkc.Error as error:
        sys.exit(str(error))
    if gpu.backend != "vulkan":
        parser.error("the report is about a Vulkan device, not the CPU")

    start, parts = time.monotonic(), {}
    print(f"Checking {gpu.name}. This takes up to {arguments.minutes:g} minutes.", flush=True)
    for title, share, run in [
        ("Selftest", SELFTEST_ENDS, selftest),
        ("Tests", TESTS_END, partial(tests, pytest_arguments=pytest_arguments)),
        ("Benchmarks", BENCHMARKS_END, partial(benchmarks, only=arguments.only)),
    ]:
        print(f"{title}: ", end="", flush=True)
        parts[title] = run(gpu.device, start + 60 * arguments.minutes * share - time.monotonic())
        print("" if parts[title].passed else "FAILED. ", parts[title].summary, sep="", flush=True)
        # After every part, in case the next takes the machine down.
        arguments.out.write_text(report(gpu.name, parts, time.monotonic() - start), "utf-8")
    print(f"The report is in {arguments.out}.")
    sys.exit(not all(part.passed for part in parts.values()))


if __name__ == "__main__":
    main()
