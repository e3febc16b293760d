"""Shows figures as tables."""

import sys
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from llm_gateway.bench.bounds import Latencies
from llm_gateway.bench.results import METRICS, Figures

_TOTALS = {
    "num_prompts": ("Offered", ",.0f"),
    "completed": ("Served", ",.0f"),
    "refused": ("Refused", ",.0f"),
    "failed": ("Failed", ",.0f"),
    "attainment": ("Attainment", ".1%"),
    "request_goodput": ("Goodput, requests/s", ",.3f"),
    "request_throughput": ("Requests/s", ",.3f"),
    "input_throughput": ("Texts/s", ",.1f"),
    "audio_throughput": ("Audio seconds/s", ",.1f"),
    "output_throughput": ("Output tokens/s", ",.1f"),
    "total_token_throughput": ("All tokens/s", ",.1f"),
    "prefix_cache_hit_share": ("Prefix cache hits", ".1%"),
}
_BRIEF = {
    "request_throughput": ("Req/s", ",.2f"),
    "request_goodput": ("Good/s", ",.2f"),
    "least_attainment": ("Attained", ".1%"),
    "output_throughput": ("Tokens/s", ",.1f"),
    "median_ttft_ms": ("TTFT ms", ",.1f"),
    "median_tpot_ms": ("TPOT ms", ",.1f"),
}
_MOST_ERRORS = 5


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    print(title, flush=True)
    Console(markup=False, width=None if sys.stdout.isatty() else 200).print(table)


def show_bounds(bounds: Mapping[str, Latencies], unloaded: Mapping[str, Latencies]) -> None:
    rows = [
        [kind, metric.upper(), _cell(unloaded.get(kind, {}).get(metric), ",.1f"), f"{ms:,.1f}"]
        for kind, limits in bounds.items()
        for metric, ms in limits.items()
    ]
    if rows:
        show("Bounds", ["Class", "", "Unloaded ms", "Bound ms"], rows)


def show_run(title: str, figures: Figures) -> None:
    classes = figures["classes"]
    columns = {"Overall": figures} | (classes if len(classes) > 1 else {})
    labels = _TOTALS | {
        key: (_label(key), ",.1f")
        for key in figures
        if key.endswith(tuple(f"_{m}_ms" for m in METRICS)) and not key.startswith("std")
    }
    rows = [
        [label, *(_cell(column[key], form) for column in columns.values())]
        for key, (label, form) in labels.items()
        if figures[key] is not None or key not in ("input_throughput", "audio_throughput")
    ]
    show(f"{title}: {figures['duration']:,.1f} s", ["", *columns], rows)
    if figures.get("spec_decode_num_drafts"):
        print(
            "Speculation: {spec_decode_acceptance_rate:.1f}% of {spec_decode_draft_tokens:,} draft "
            "tokens were accepted; a step with a draft gave {spec_decode_acceptance_length:.2f} "
            "tokens.".format_map(figures)
        )
    for error, count in list(figures["error_counts"].items())[:_MOST_ERRORS]:
        print(f"{count:,} not served: {error}")
    if count := figures["short_replies"]:
        print(f"{count:,} replies were shorter than asked for, despite ignore_eos.")


def show_points(
    title: str, header: Sequence[str], rows: Iterable[tuple[list[str], Figures]]
) -> None:
    """Show a line for each run: its own cells, and then its main figures."""
    show(
        title,
        [*header, *(label for label, _ in _BRIEF.values())],
        (
            [*cells, *(_cell(figures[key], form) for key, (_, form) in _BRIEF.items())]
            for cells, figures in rows
        ),
    )


def show_ratios(title: str, ratios: Mapping[str, Figures]) -> None:
    rows = [
        [_label(key), f"{ratio['median']:.2f}", f"{ratio['min']:.2f} to {ratio['max']:.2f}"]
        for key, ratio in ratios.items()
        if not key.startswith(("mean", "std"))
    ]
    show(title, ["", "Median ratio", "Range"], rows)


def _label(key: str) -> str:
    if key in _TOTALS:
        return _TOTALS[key][0]
    statistic, metric, _ = key.split("_")
    return f"{metric.upper()} {statistic}, ms"


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
