"""`headway train`: fit a length predictor to requests whose answer lengths are known."""

import shlex
from pathlib import Path

import click
from rich.console import Console
from rich.progress import Progress

from predictor.bundle import Bundle
from predictor.example import balance
from predictor.manifest import BUNDLED_DIRECTORY, BundleError, prepare_directory
from predictor.training import STEPS, TrainingError, train
from sidecar.cli.scanning import gpu_option, scanner_for
from sidecar.errors import BadInput
from sidecar.text import printable
from sidecar.tools.examples import read_examples


@click.command("train")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--out", type=Path, metavar="DIR", required=True, help="Where to write the model.")
@click.option("--from-scratch", is_flag=True, help="Ignore the bundled model. For large, varied data.")
@gpu_option
def command(files: tuple[str, ...], out: Path, from_scratch: bool, gpu: str) -> None:
    """Train a length predictor, starting from the bundled one.

    Reads requests, each with its answer's "output_tokens": JSON Lines, a JSON array, an OpenAI batch
    file or CSV. Optional fields: "source" (a kind of traffic), "group" (shared by related requests)
    and "finish_reason". A reply that reached its token limit, or whose reason is "length" or
    "cancelled", counts as a lower bound.
    """
    console = Console(stderr=True)
    try:
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("Reading", total=len(STEPS) + 1)
            examples = balance(read_examples(files, scanner_for(gpu)))
            prepare_directory(out)
            prior = None if from_scratch else Bundle.load(BUNDLED_DIRECTORY)
            bundle = train(examples, prior, lambda step: progress.update(task, description=step, advance=1))
        bundle.save(out)
    except (BundleError, TrainingError) as error:
        raise BadInput(printable(str(error))) from error
    quoted = printable(shlex.quote(str(out)))
    click.echo(f"Trained on {len(examples):,} examples. To use it: headway serve --model {quoted}")
