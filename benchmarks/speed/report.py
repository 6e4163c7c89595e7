"""Turns one case's measurements into ratios and a Markdown table."""

from statistics import median

from benchmarks.speed.data import Work
from benchmarks.speed.race import Result
from benchmarks.speed.workloads import Case

H100_FLOPS = 989e12


def spread(ratios: list[float]) -> str:
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def table(case: Case, work: Work, results: dict[str, Result]) -> str:
    """Every ratio is taken within a round; the table has their median, least and greatest."""
    done = {name: result for name, result in results.items() if not result.error}
    matmul = done.pop("matmul", None)
    rates = [2 * case.matmul_size**3 / s for s in matmul.step_seconds] if matmul else []
    peers = [name for name in done if not name.startswith(("minitrain", "exact"))]
    baselines = [name for name in peers if name.startswith("baseline")]
    peers = [name for name in peers if name not in baselines] or baselines
    # One peer for all rounds: the best of each round would add the noise to the peers' side.
    faster = min(peers, key=lambda name: median(done[name].step_seconds), default=None)
    leaner = min(peers, key=lambda name: done[name].peak_bytes, default=None)
    flops_per_rank = (work.flops or 0) / case.ranks

    rows, notes = [], []
    for name, result in done.items():
        seconds = result.step_seconds
        row = {
            "contender": name,
            "tokens/s": f"{work.tokens / median(seconds):,.0f}",
            "step, s": f"{median(seconds):.2f}",
            "peak GiB": f"{result.peak_bytes / 2**30:.2f}",
            "first step, s": f"{result.first_step_seconds:.0f}",
        }
        if rates and work.flops:
            shares = [flops_per_rank / s / rate for s, rate in zip(seconds, rates)]
            row["of matmul rate"] = f"{median(shares):.0%}"
        if case.device == "cuda" and work.flops:
            row["MFU of 989 TFLOP/s"] = f"{flops_per_rank / median(seconds) / H100_FLOPS:.1%}"
        if faster and leaner:
            ratios = [peer / own for peer, own in zip(done[faster].step_seconds, seconds)]
            row[f"speed over {faster}"] = spread(ratios)
            row[f"memory over {leaner}"] = f"{result.peak_bytes / done[leaner].peak_bytes:.2f}x"
        if (
            earlier := done.get(name.replace("minitrain", "baseline"))
            if "minitrain" in name
            else None
        ):
            ratios = [was / own for was, own in zip(earlier.step_seconds, seconds)]
            notes.append(f"\n{name} has {spread(ratios)} the speed of the baseline.")
        if plain := done.get(name.replace("exact", "minitrain")) if "exact" in name else None:
            ratios = [own / usual for usual, own in zip(plain.step_seconds, seconds)]
            notes.append(f"\n{name} takes {spread(ratios)} the time of a usual step.")
        rows.append(row)

    title = f"**{case.workload}**: {case.ranks} rank(s) of {case.threads} thread(s), {case.dtype}"
    title += f", {case.rows} records or sequences of up to {case.seq_len}"
    if case.is_counted:
        title += f", {case.parameters() / 1e6:,.1f}M parameters"
    if rates:
        title += f"; matmul rate {case.ranks * median(rates) / 1e9:,.0f} GFLOP/s"
    cells = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)] if rows else []
    lines = [f"| {' | '.join(line)} |" for line in cells]
    failures = [f"\n{name} failed: {r.error}" for name, r in results.items() if r.error]
    return "\n".join([title, "", *lines, *notes, *failures, ""])
