"""`headway predict`: a forecast for each request body in a file."""

import os
from pathlib import Path

import click
import orjson

from predictor.bundle import Bundle
from predictor.manifest import BUNDLED_DIRECTORY, BundleError
from sidecar.cli.scanning import gpu_option, scanner_for
from sidecar.errors import BadInput
from sidecar.text import printable
from sidecar.tools.examples import BATCH_PROMPTS, in_batches
from sidecar.tools.records import read_records


@click.command("predict")
@click.argument("file", metavar="FILE|-")
@click.option("--model", type=Path, metavar="DIR", help="A model from `headway train`. [default: bundled]")
@gpu_option
def command(file: str, model: Path | None, gpu: str) -> None:
    """Forecast the answer length of each request in a file.

    Reads requests with "messages" or "prompt": JSON Lines, a JSON array, an OpenAI batch file or CSV.
    Writes one line for each, in order: p10, p50, p90 and mean, in tokens, none above the
    request's own token limit.
    """
    try:
        bundle = Bundle.load(model or BUNDLED_DIRECTORY)
    except BundleError as error:
        raise BadInput(printable(str(error))) from error
    prompts = (record.prompt() for record in read_records([file]))
    with_limits = ((prompt, prompt.token_limit) for prompt in prompts)
    # Whoever writes to a pipe may be waiting for one line's forecast before sending the next.
    size = BATCH_PROMPTS if file != "-" and os.path.isfile(file) else 1  # noqa: PTH113 (Path's can raise)
    for rows, limits in in_batches(with_limits, scanner_for(gpu), size):
        for forecast, limit in zip(bundle.forecast_many(rows), limits, strict=True):
            figures = forecast.capped(limit)._asdict()
            click.echo(orjson.dumps({name: round(tokens, 1) for name, tokens in figures.items()}))
