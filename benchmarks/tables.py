"""The text between each pair of markers in docs/speed.md and README.md, from the data."""

from collections.abc import Callable, Iterable
from statistics import geometric_mean, median

import comparisons as jobs
from comparisons import Job, grouped, mean_ratio, measured, ratio
from results import Record, Results

from plait.bench.limit import SMALLEST_BYTES
from plait.bench.markdown import size_name
from plait.cost.units import duration

Records = list[Record]


def table(header: str, rows: Iterable[Iterable[object]]) -> str:
    """`header` has bars between its titles."""
    lines = [header, "|".join(["---"] * (header.count("|") + 1))]
    return "\n".join(f"|{line}|" for line in lines + ["|".join(map(str, row)) for row in rows])


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 999.5 else f"{value:#.3g}".rstrip(".")


def ms(seconds: float) -> str:
    return figure(1e3 * seconds)


def place(cell: Record) -> str:
    return f"{cell['op']}, {size_name(cell['bytes'])}"


def having(records: Records, key: str) -> Records:
    return [record for record in records if key in record]


def left_out(names: Iterable[str], data: Results) -> str:
    missing = [f"`{name}`" for name in dict.fromkeys(names) if name not in data]
    return f"Not measured: {', '.join(missing)}." if missing else ""


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def job_table(header: str, chosen: Iterable[Job], data: Results, row: Callable) -> str:
    rows = [[job.title, *row(cells)] for job, cells in measured(chosen, data)]
    absent = left_out((job.measurement for job in chosen), data)
    return paragraphs(table(header, rows) if rows else "", absent)


def picture(name: str, caption: str, drawn: Iterable[str]) -> str:
    return f"![{caption}](plots/{name}.svg)" if name in drawn else ""


def processor(data: Results) -> str:
    any_file = next(iter(data.values()))
    return f"{any_file['cores']} {'virtual ' * any_file['virtual']}cores of {any_file['processor']}"


def machine(data: Results, others: Iterable[Results]) -> str:
    if not data:
        return "Nothing has been measured."
    versions = dict.fromkeys(pair for each in data.values() for pair in each["versions"].items())
    programs = ", ".join(map(" ".join, sorted(versions, key=lambda pair: pair[0].lower())))
    lines = []
    for other in others:
        means = [f"{j.title}: {mean_ratio(c):.2f}" for j, c in measured(jobs.HEADLINE, other)]
        if means:
            lines.append(f"- Geometric means on {processor(other)}. {'; '.join(means)}.")
    return paragraphs(f"Measured on **{processor(data)}**, with {programs}.", "\n".join(lines))


def headline(data: Results) -> str:
    def row(cells: Records) -> list[str]:
        peers = dict.fromkeys(name for cell in cells for name in cell["peers"])
        names = ["Gloo" if name.startswith("Gloo") else name.rpartition(" ")[0] for name in peers]
        rival = f"The fastest of {', '.join(names)}" if len(names) > 1 else names[0]
        rival = f"mpi4py on {rival}" if "call" in cells[0] else rival
        return [rival, f"{mean_ratio(cells):.2f}", f"{min(map(ratio, cells)):.2f}"]

    lead = f"The rival's time over plait's, on {processor(data)}:" if data else ""
    header = "Job|Rival|Geometric mean|Worst cell"
    return paragraphs(lead, job_table(header, jobs.HEADLINE, data, row))


def summary(chosen: Iterable[Job], data: Results) -> str:
    def row(cells: Records) -> list[str]:
        long = [cell for cell in cells if cell["bytes"] >= SMALLEST_BYTES]
        worst, losses = min(cells, key=ratio), sum(ratio(cell) < 1 for cell in cells)
        means = f"{mean_ratio(cells):.2f}", f"{mean_ratio(long):.2f}"
        return [*means, f"{losses}/{len(cells)}", f"{ratio(worst):.2f}", place(worst)]

    return job_table("Job|Mean|From 1 MiB|Losses|Worst|Where", chosen, data, row)


def allreduce_times(data: Results) -> str:
    chosen = jobs.SHARED, jobs.ORDINARY, jobs.FOUR_SHARED, jobs.TCP, jobs.TORCH
    times = {
        job.title: {cell["bytes"]: cell["time_us"] for cell in cells if cell["op"] == "allreduce"}
        for job, cells in measured(chosen, data)
    }
    sizes = sorted({size for each in times.values() for size in each})
    rows = [
        [title, *(figure(each[size]) if size in each else "" for size in sizes)]
        for title, each in times.items()
    ]
    header = "|".join(["plait's allreduce, µs", *map(size_name, sizes)])
    return table(header, rows) if rows else ""


def over_the_limit(data: Results) -> str:
    means = [
        geometric_mean(cell["time_us"] / cell["limit_us"] for cell in having(cells, "limit_us"))
        for _, cells in measured((jobs.SHARED, jobs.ORDINARY), data)
    ]
    text = (
        "From 1 MiB, two ranks take {:.2f} times [the limit](bench.md#the-limit) of a plain copy "
        "on shared arrays, and {:.2f} on ordinary ones."
    )
    return text.format(*means) if means else ""


def mpi_calls(records: Records) -> str:
    rows = ([r["call"], figure(r["time_us"]), f"{ratio(r):.2f}"] for r in records)
    return table("Call|plait, µs|Ratio", rows)


def footprint(records: Records) -> str:
    [r] = records
    rows = [
        ["`import plait`, after NumPy", duration(r["import_s"])],
        ["From `init` to a first result", duration(r["first_result_s"])],
        ["A core's share, waiting; idle", f"{r['wait_share']:.1%}; {r['idle_share']:.3%}"],
        ["A new buffer and size, over a repeat", f"{r['new_over_repeated']:.2f}"],
        ["A 1 GiB allreduce, beyond its array", f"{r['mib_beyond_a_gib']:.1f} MiB"],
        ["Choosing for 1,024 ranks, at most", duration(r["longest_choice_s"])],
    ]
    for what in ("calls", "groups"):
        grown = "{kib:+} KiB, {threads:+} threads, {descriptors:+} descriptors".format(**r[what])
        rows.append([f"After {r[what]['times']:,} {what}", grown])
    return table("What|Cost", rows)


def start_up(records: Records) -> str:
    r = max(records, key=lambda record: record["ranks"])
    return (
        f"Over TCP, {r['ranks']} ranks start in {duration(r['init_s'])}, with "
        f"{r['store']['writes']:,} writes to the store. After a small allreduce they hold "
        f"{r['connections']['after_allreduce']:,} connections, for "
        f"{r['ranks'] * (r['ranks'] - 1) // 2:,} pairs."
    )


def growing(records: Records) -> str:
    times = {record["transport"]: duration(record["grow_s"]) for record in records}
    return (
        f"On {records[0]['ranks']} ranks, `g.grow(1)` and a first allreduce take {times['auto']} "
        f"in shared memory and {times['tcp']} over TCP."
    )


def torch_small_call(records: Records) -> str:
    r = records[0]
    return (
        f"A small `all_reduce` takes {r['plait_us'] / r['idle_us']:.1f} times as long as on a "
        "backend that does nothing."
    )


def torch_steps(records: Records) -> str:
    def row(r: Record) -> list[str]:
        ratios = (f"{r['gloo_ms'] / r[key]:.2f}" for key in ("plait_ms", "free_ms"))
        return [r["workload"], figure(r["plait_ms"]), *ratios]

    return table("Workload|plait, ms|Ratio|Ceiling", map(row, records))


def cost_model(records: Records) -> str:
    rows = (
        [
            *(r["job"], r["sizes"], f"{r['error']:.0%}"),
            f"{r['within']}/{r['cells']} within {r['tolerance']:.0%}",
            f"{r['worst']['loss']:+.0%}" + f", {place(r['worst'])}" * (r["worst"]["loss"] > 0),
        ]
        for r in having(records, "sizes")
        if r["sizes"] in ("all", "from 1 MiB", "below 1 MiB")
    )
    return table("Job|Sizes|Median error|Choices near the best|Worst choice", rows)


def line_rate(records: Records) -> str:
    rows, allreduce = [], {}
    for case in grouped(records, "op", "nics"):
        runs = {record["runner"]: record for record in case}
        own = runs["plait"]
        if own["op"] == "allreduce":
            allreduce[own["nics"]] = own["seconds"], runs["clear"]["seconds"]
        if own["nics"] == 1:
            shares = (f"{runs[runner]['of_line_rate']:.0%}" for runner in runs)
            rows.append([own["op"], f"`{own['algorithm']}`", ms(own["seconds"]), *shares])
    encrypted, clear = (one / two for one, two in zip(allreduce[1], allreduce[2], strict=True))
    return paragraphs(
        table("Collective|Algorithm|ms|Encrypted|Clear|Gloo", rows),
        f"Two NICs make that allreduce {encrypted:.2f} times as fast, or {clear:.2f} in the clear.",
    )


def multicast(records: Records) -> str:
    rows = (
        [
            *(r["op"], f"`{r['runner']}`", f"{r['loss']}%"),
            *(f"{r['of_line_rate']:.0%}", f"{r['sent_mb']:.2f}"),
        ]
        for case in grouped(records, "op")
        for r in case
    )
    return table("Collective|Algorithm|UDP dropped|Of line rate|MB sent", rows)


def encryption(records: Records) -> str:
    def row(r: Record) -> list[str]:
        others = (f"{r[f'{name}_s'] / r['encrypted_s']:.2f}" for name in ("clear", "gloo", "limit"))
        return [place(r), figure(1e6 * r["encrypted_s"]), *others]

    return paragraphs(
        table("Call|Encrypted, µs|Clear|Gloo|Limit", map(row, records)),
        f"AES-128-GCM does {median(r['cipher_gb_s'] for r in records):.1f} GB/s here.",
    )


def synthesis(records: Records) -> str:
    exact = having(records, "row")
    solved = sum(record["status"] == "found" for record in exact)
    rows = (
        [f"`{r['topology']}`", f"{r['ranks']:,}", f"{r['of_bound']:.1%}", f"{r['seconds']:.1f}"]
        for r in having(records, "of_bound")
    )
    return paragraphs(
        table("Topology|Ranks|Of the optimum|Seconds", rows),
        f"The exact search solves {solved} cases of Cai et al. (PPoPP 2021) and proves "
        f"{len(exact) - solved} infeasible, each within "
        f"{duration(max(record['seconds'] for record in exact))}.",
    )


def shaped_synthesis(records: Records) -> str:
    def gain(case: Records) -> str:
        times = {record["runner"]: record["seconds"] for record in case}
        own = times.pop("synthesized")
        return f"{min(times.values()) / own:.2f}"

    ops = dict.fromkeys(record["op"] for record in records)
    rows = ([n[0]["network"], *map(gain, grouped(n, "op"))] for n in grouped(records, "network"))
    errors = (abs(r["seconds"] / r["price_s"] - 1) for r in records if r["runner"] == "synthesized")
    return paragraphs(
        table("|".join([f"Links, {size_name(records[0]['bytes'])}", *ops]), rows),
        f"Each is within {max(errors):.1%} of its price.",
    )


def adasum(records: Records) -> str:
    keys = "adasum_s", "fused_s", "sum_s", "gloo_s"
    rows = ([r["ranks"], *(ms(r[key]) for key in keys)] for r in records)
    return table(f"Ranks|Adasum|As {records[0]['tensors']} tensors|plait's sum|Gloo's sum", rows)


def resharding(records: Records) -> str:
    def row(cases: Records) -> list[str]:
        ratios = [r["dtensor_s"] / r["plait_s"] for r in cases]
        error = median(abs(r["price_s"] / r["alone_s"] - 1) for r in cases)
        extra = max(r["extra_mib"] for r in cases)
        means = f"{geometric_mean(ratios):.1f}", f"{min(ratios):.1f}"
        return [cases[0]["mesh"], *means, f"{error:.0%}", f"{extra:.1f}"]

    header = "Mesh|Mean|Worst|Prices' median error|MiB beyond the output"
    return table(header, map(row, grouped(records, "mesh")))


def autosharding(records: Records) -> str:
    def row(ways: Records) -> list[str]:
        plan, *by_hand = ways
        best = min(by_hand, key=lambda way: way["step_s"])
        case = (plan[key] for key in ("model", "mesh", "batch", "optimizer"))
        times = f"{plan['planning_s']:.1f}", f"{plan['step_s']:.2f}"
        return [*case, *times, best["way"], f"{best['step_s'] / plan['step_s']:.2f}"]

    header = "Model|Mesh|Batch|Optimizer|Planning, s|Step, s|Best by hand|Ratio"
    return table(header, map(row, grouped(records, "model", "mesh", "batch", "optimizer")))


def threads(records: Records) -> str:
    sizes = (size_name(each[0]["bytes"]) for each in grouped(records, "bytes"))
    rows = (
        [kernel[0]["kernel"], *(f"{r['alone']:.1f}→{r['together']:.1f}" for r in kernel)]
        for kernel in grouped(records, "kernel")
    )
    return table("|".join(["Kernel", *sizes]), rows)


def free_threading(records: Records) -> str:
    [r] = records
    gains = {kind: rates["2"] / rates["1"] for kind, rates in r["calls_a_second"].items()}
    return (
        f"On Python {r['python']} with the GIL {'on' if r['gil'] else 'off'}, two threads make "
        f"{gains['subgroups']:.2f} times the calls of one on subgroups of a job, and "
        f"{gains['jobs']:.2f} on a job each."
    )


# Each shows the measurement of its own name.
OF_ONE_MEASUREMENT = (
    *(mpi_calls, footprint, start_up, growing, torch_small_call, torch_steps, cost_model),
    *(line_rate, multicast, encryption, synthesis, shaped_synthesis, adasum, resharding),
    *(autosharding, threads, free_threading),
)


def speed_page(data: Results, others: Iterable[Results], drawn: Iterable[str]) -> dict[str, str]:
    """By the name of its marker. `drawn` names the plots that there is data for."""
    blocks = {
        name: write(data[name]["records"]) if name in data else left_out([name], data)
        for write in OF_ONE_MEASUREMENT
        for name in [write.__name__]
    }
    return blocks | {
        "machine": machine(data, others),
        "against_mpi": paragraphs(
            summary(jobs.AGAINST_MPI, data),
            picture("cells", "Every cell's ratio", drawn),
            allreduce_times(data),
            over_the_limit(data),
        ),
        "torch_calls": summary([jobs.TORCH], data),
        "resharding": paragraphs(
            blocks["resharding"], picture("resharding", "Each case's ratio", drawn)
        ),
    }
