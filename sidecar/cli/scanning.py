"""The `--gpu` flag of the commands that read files of prompts."""

from collections.abc import Sequence

import click

from gpu_probe.kernels import NO_CUPY, open_kernels
from predictor.features import Scanner
from sidecar.tools.examples import BATCH_PROMPTS

gpu_option = click.option(
    "--gpu",
    type=click.Choice(["auto", "on", "off"]),
    default="auto",
    envvar="HEADWAY_GPU",
    help="Whether to compute features on a GPU. [default: auto, for a large input]",
)


def scanner_for(gpu: str) -> Scanner:
    """With `auto`, only an input that fills a batch pays the seconds that opening a GPU takes."""
    kernels, may_open = open_kernels(gpu == "on"), gpu == "auto"

    def scan(windows: Sequence[bytes]) -> list[tuple[bytes, list[int]]]:
        nonlocal may_open
        if may_open and len(windows) >= BATCH_PROMPTS:
            may_open = False
            kernels.open_gpu()
            if kernels.failure != NO_CUPY:
                kernels.report_failure()
        return kernels.scan(windows)

    return scan
