"""Turns one case's measurements into ratios and a Markdown table."""

from statistics import median

from benchmarks.speed.race import Result
from benchmarks.speed.workloads import Case

H100_FLOPS = 989e12


def spread(ratios: list[float]) -> str:
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def table(case: Case, results: dict[str, Result]) -> str:
    """Every ratio is taken within a round; the table has their median, least and greatest."""
    done = {name: result for name, result in results.items() if not result.error}
    matmul = done.pop("matmul", None)
    rates = [2 * case.matmul_size**3 / s for s in matmul.step_seconds] if matmul else []
    peers = [name for name in done if not name.startswith("minitrain")]
    # One peer for all rounds: the best of each round would add the noise to the peers' side.
    faster = min(peers, key=lambda name: median(done[name].step_seconds), default=None)
    leaner = min(peers, key=lambda name: done[name].peak_bytes, default=None)
    tokens = case.rows * case.seq_len
    flops_per_rank = tokens * case.flops_per_token() / case.ranks

    rows = []
    for name, result in done.items():
        seconds = result.step_seconds
        row = {
            "contender": name,
            "tokens/s": f"{tokens / median(seconds):,.0f}",
            "peak GiB": f"{result.peak_bytes / 2**30:.2f}",
            "first step, s": f"{result.first_step_seconds:.0f}",
        }
        if rates:
            shares = [flops_per_rank / s / rate for s, rate in zip(seconds, rates)]
            row["of matmul rate"] = f"{median(shares):.0%}"
        if case.device == "cuda":
            row["MFU of 989 TFLOP/s"] = f"{flops_per_rank / median(seconds) / H100_FLOPS:.1%}"
        if faster and leaner:
            ratios = [peer / own for peer, own in zip(done[faster].step_seconds, seconds)]
            row[f"speed over {faster}"] = spread(ratios)
            row[f"memory over {leaner}"] = f"{result.peak_bytes / done[leaner].peak_bytes:.2f}x"
        rows.append(row)

    title = f"**{case.workload}**: {case.ranks} rank(s) of {case.threads} thread(s), {case.dtype}"
    title += f", {case.rows} rows of {case.seq_len}, {case.parameters() / 1e6:,.1f}M parameters"
    if rates:
        title += f"; matmul rate {case.ranks * median(rates) / 1e9:,.0f} GFLOP/s"
    cells = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)] if rows else []
    lines = [f"| {' | '.join(line)} |" for line in cells]
    failures = [f"\n{name} failed: {r.error}" for name, r in results.items() if r.error]
    return "\n".join([title, "", *lines, *failures, ""])
