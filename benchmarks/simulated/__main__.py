"""Regenerates every simulated table in docs/results.md, in place.

DATA_DIR holds test/*.jsonl.gz, which are requests with their "output_tokens" that the bundled predictor did
not train on, and traces/*.gz. Nobody is refused in these runs, so every policy answers the same requests.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from benchmarks.simulated import latencies, shares
from benchmarks.simulated.runs import Data, Table
from corpus.labels import REAL_PROMPTS

DOCUMENT = Path(__file__).parents[2] / "docs" / "results.md"
TABLES: dict[str, Callable[[Data], Table]] = {
    table.__name__: table
    for table in (
        latencies.real_prompts,
        latencies.pausing,
        latencies.overload,
        latencies.overload_levels,
        shares.tenants,
        shares.allowance,
        shares.flood,
        latencies.warmth,
        latencies.traces,
        latencies.forecasts,
    )
}


def markdown(table: Table) -> str:
    headings, *rows = table
    rule = "|---|" + "--:|" * (len(headings) - 1)
    return "\n".join([f"| {' | '.join(headings)} |", rule, *(f"| {' | '.join(row)} |" for row in rows)])


@click.command(help=__doc__)
@click.argument("data_dir", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--table", "names", type=click.Choice(list(TABLES)), multiple=True, help="Default: all.")
def main(data_dir: Path, names: Sequence[str]) -> None:
    data = Data(data_dir)
    if missing := [name for name in REAL_PROMPTS if name not in data.sources]:
        raise click.UsageError(f"{data_dir / 'test' / missing[0]}.jsonl.gz is missing")
    for name in names or TABLES:
        text = markdown(TABLES[name](data))
        click.echo(f"{name} (simulated)\n{text}\n")
        document = DOCUMENT.read_text(encoding="utf-8")
        if not (place := re.search(f"<!-- table: {name} -->\n(.*?)<!-- end -->", document, re.DOTALL)):
            raise click.ClickException(f"{DOCUMENT} has no place for the table {name}")
        DOCUMENT.write_text(
            f"{document[: place.start(1)]}{text}\n{document[place.end(1) :]}", encoding="utf-8"
        )


if __name__ == "__main__":
    main()
