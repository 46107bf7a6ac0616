"""`headway gpu`: this machine's GPUs, and whether Headway's kernels work and pay on them."""

from collections.abc import Sequence

import click
import orjson
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpu_probe.kernels import Kernels
from gpu_probe.nvml import Probe
from gpu_probe.readings import Reading
from sidecar.text import printable

_BATCH_UNITS = {"features": "prompts", "windows": "samples"}
_GIB = 1 << 30


@click.command("gpu")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def command(as_json: bool) -> None:
    """Show the GPUs, check the kernels against their NumPy twins, and time them.

    It holds a CUDA context while it runs, which takes GPU memory. Having no GPU is not an error.
    """
    probe, kernels = Probe(), Kernels()
    readings = probe.read()  # before our own context adds to them
    probe.close()
    kernels.open_gpu()
    if as_json:
        report = {
            "devices": readings,
            "devices_problem": probe.problem,
            "kernels_device": kernels.gpu_name,
            "kernels_problem": kernels.failure,
            "kernels": {name: timing._asdict() for name, timing in kernels.timings.items()},
        }
        click.echo(orjson.dumps(report, option=orjson.OPT_INDENT_2))
        return
    if readings:
        _print_table(("GPU", "name", "busy", "GiB", "W", "°C", "MHz", "state"), [*map(_cells, readings)])
    if probe.problem:
        click.echo(printable(f"{'Problem' if readings else 'No GPU found'}: {probe.problem}."))
    _print_kernels(kernels)


def _print_kernels(kernels: Kernels) -> None:
    if kernels.failure:
        click.echo(printable(f"The kernels run with NumPy: {kernels.failure}"))
        return
    click.echo(printable(f"On {kernels.gpu_name}, each kernel equals its NumPy twin."))
    rows = [
        (
            name,
            "never" if timing.gpu_from is None else f"from {timing.gpu_from:,} {_BATCH_UNITS[name]}",
            f"{timing.speed_up:.2f}x at {timing.largest_batch:,} {_BATCH_UNITS[name]}",
        )
        for name, timing in kernels.timings.items()
    ]
    _print_table(("kernel", "uses the GPU", "speed-up, with transfers"), rows)


def _cells(gpu: Reading) -> tuple[str, ...]:
    states = ["lost"] * gpu.lost + ["MIG"] * gpu.mig + [*gpu.slowdowns]
    if gpu.uncorrected_errors:
        states.append(f"{gpu.uncorrected_errors} uncorrected ECC")
    return (
        str(gpu.index),
        gpu.name,
        "-" if gpu.utilisation_ratio is None else f"{gpu.utilisation_ratio:.0%}",
        _figures(gpu.memory_used_bytes, gpu.memory_total_bytes, unit=_GIB),
        _figures(gpu.power_w, gpu.power_limit_w),
        _figures(gpu.temperature_c),
        _figures(gpu.clock_mhz, gpu.max_clock_mhz),
        ", ".join(states) or ("-" if gpu.throttles is None else "ok"),
    )


def _figures(*values: float | None, unit: int = 1) -> str:
    return "/".join("-" if value is None else f"{value / unit:.0f}" for value in values)


def _print_table(headings: tuple[str, ...], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console().print(table)
