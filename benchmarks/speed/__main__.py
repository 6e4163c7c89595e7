"""Measure minitrain beside its peers. Overrides after `--` go to minitrain."""

import argparse
import itertools
import json
import math
import os
import platform
import re
import sys
import tempfile
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path

import torch

from benchmarks.speed.data import write_data
from benchmarks.speed.race import race
from benchmarks.speed.report import table
from benchmarks.speed.workloads import ON_POLICY, PEERS, TUNING, Case, shape
from minitrain.tools.arguments import count

TRAINERS = ("minitrain", *dict.fromkeys(itertools.chain(*PEERS.values())))
CONTENDERS = [f"{trainer}-{variant}" for trainer in TRAINERS for variant in ("eager", "compiled")]
CPU_THREADS = 2


def parse(cuda: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--workload", nargs="+", choices=list(PEERS), default=["dense", "moe"])
    add("--ranks", nargs="+", type=count, default=[1] if cuda else [1, 2])
    add("--contenders", nargs="+", choices=[*TRAINERS, *CONTENDERS], default=TRAINERS)
    add("--rounds", type=count, default=3 if cuda else 5)
    add("--steps", type=count, default=20 if cuda else 1, help="timed steps in a turn")
    add("--warmup", type=int, default=3 if cuda else 0, help="untimed steps after the first")
    add("--rows", type=count, help="sequences, conversations or pairs in a step")
    add("--layers", type=count, help="in place of the workload's depth")
    add("--dtype", choices=["bfloat16", "float32"], help="default: bfloat16 where it is fast")
    add(
        "--resident",
        action=argparse.BooleanOptionalAction,
        default=not cuda,
        help="keep all contenders in memory (default on a CPU), or start each anew for each turn",
    )
    add(
        "--same-malloc",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="give the peers minitrain's settings of malloc, on a CPU",
    )
    add("--baseline", type=Path, help="another checkout of minitrain, to run as a contender too")
    add("--exact", action="store_true", help="run minitrain with training.exact as a contender too")
    add("--smoke", action="store_true", help="a tiny shape, to see that everything runs")
    add("--json", type=Path, help="also write every measurement here")
    add("overrides", nargs="*", help="for example: -- --optimizer.state_dtype float8")
    args = parser.parse_args()
    for ranks in args.ranks:
        if ranks > 1 and {*TUNING, *ON_POLICY, "choices"} & set(args.workload):
            parser.error("the workloads on SmolLM2 are measured with --ranks 1")
        if (args.rows or ranks) % ranks:
            parser.error(f"--rows must be a multiple of the {ranks} ranks")
        if cuda and ranks > torch.cuda.device_count():
            parser.error(f"{ranks} ranks need as many GPUs")
    return args


def hardware(cuda: bool) -> tuple[str, bool]:
    """The device's name, and whether it has instructions for bfloat16."""
    if cuda:
        return torch.cuda.get_device_name(), torch.cuda.get_device_capability() >= (8, 0)
    info = Path("/proc/cpuinfo").read_text() if os.path.exists("/proc/cpuinfo") else ""
    model = re.search(r"model name\s*: (.*)", info)
    name = f"{model[1] if model else platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    return name, re.search(r"\b(avx512_|amx_)?bf16\b", info) is not None


def contenders(args: argparse.Namespace, workload: str) -> list[str]:
    trainers = {"minitrain", *PEERS[workload]}
    asked = [name for name in CONTENDERS if {name, name.split("-")[0]} & set(args.contenders)]
    names = [name for name in asked if name.split("-")[0] in trainers]
    if workload in ("muon", "choices"):  # nobody compiles these
        names = [name for name in names if name.endswith("eager")]
    ours = [name for name in names if "minitrain" in name]
    if args.baseline:
        names += [name.replace("minitrain", "baseline") for name in ours]
    if args.exact:
        names += [name.replace("minitrain", "exact") for name in ours]
    return names


def usual_rows(workload: str, ranks: int, cuda: bool) -> int:
    if workload in TUNING:
        return (14 if workload == "lora" else 6) * (4 if cuda else 1)
    if workload in ON_POLICY:
        return (2 if workload == "grpo" else 8) * (4 if cuda else 1)
    if workload == "choices":
        return 256 if cuda else 8
    if workload == "masks":
        return ranks
    return 2 * ranks if cuda else math.lcm(8, ranks)


def main() -> int:
    cuda = torch.cuda.is_available()
    device = "cuda" if cuda else "cpu"
    args = parse(cuda)
    machine, fast_bfloat16 = hardware(cuda)
    packages = ("torch", "transformers", "torchtitan", "trl", "peft", "lm_eval")
    versions = {
        found.name: found.version for name in packages for found in distributions(name=name)
    }
    print(f"{machine}; {', '.join(map(' '.join, versions.items()))}; {args.rounds} round(s)\n")

    cases, failed = [], False
    for workload, ranks in itertools.product(args.workload, args.ranks):
        sizes, seq_len = shape(workload, "smoke" if args.smoke else device)
        if args.layers:
            sizes["num_hidden_layers"] = args.layers
        with tempfile.TemporaryDirectory() as folder:
            case = Case(
                workload=workload,
                sizes=sizes,
                seq_len=seq_len,
                rows=args.rows or usual_rows(workload, ranks, cuda),
                ranks=ranks,
                threads=max(1, CPU_THREADS // ranks),
                device=device,
                dtype=args.dtype or ("bfloat16" if fast_bfloat16 else "float32"),
                folder=Path(folder),
                minitrain_overrides=tuple(args.overrides),
                baseline=str(args.baseline.resolve()) if args.baseline else None,
                same_malloc=args.same_malloc,
            )
            work, names = write_data(case), contenders(args, workload)
            results = race(case, names, args.rounds, args.steps, args.warmup, args.resident)
        print(table(case, work, results), flush=True)
        failed |= any(result.error for result in results.values())
        record = asdict(case) | {"results": {name: asdict(r) for name, r in results.items()}}
        del record["folder"]
        cases.append(record)
        if args.json:  # after each case, so that an interrupted run keeps what it has
            report = {"machine": machine, "versions": versions, "cases": cases}
            args.json.write_text(json.dumps(report, indent=2) + "\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
