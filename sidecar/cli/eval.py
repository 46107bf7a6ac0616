"""`headway eval`: score a length predictor on requests whose answer lengths are known."""

from collections.abc import Mapping
from pathlib import Path

import click
import orjson
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from predictor.bundle import Bundle
from predictor.evaluation import outcomes_of, without
from predictor.example import balance
from predictor.manifest import BUNDLED_DIRECTORY, BundleError
from predictor.scoring import LONG_FROM_TOKENS, SHORT_BELOW_TOKENS, Outcome, Scores, score
from predictor.training import TrainingError, train
from sidecar.cli.outputs import check_plot, writing
from sidecar.cli.scanning import gpu_option, scanner_for
from sidecar.errors import BadInput
from sidecar.text import printable
from sidecar.tools.examples import read_examples

_COLUMNS = {
    "rows": "{:,}",
    "tau": "{:.3f}",
    "tau p50": "{:.3f}",
    "pairs": "{:.3f}",
    "covered": "{:.0%}",
    "error": "{:,.0f}",
    "ratio": "{:.2f}",
}
_KEY = f"""\
tau: Kendall's, of the mean (which orders the queue) and of p50; 0 is chance.
pairs: answers under {SHORT_BELOW_TOKENS} tokens ranked before those of {LONG_FROM_TOKENS} or more.
covered: answers from p10 to p90; 80% is right.
error: of p50, in tokens. ratio: the means' total over the answers' total."""


@click.command("eval")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--model", type=Path, metavar="DIR", help="A model from `headway train`. [default: bundled]")
@click.option("--leave-one-source-out", is_flag=True, help="Score each source with a model of the others.")
@click.option("--plot", type=Path, metavar="FILE", help="Write a reliability plot: .png, .svg or .pdf.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@gpu_option
def command(
    files: tuple[str, ...],
    model: Path | None,
    leave_one_source_out: bool,
    plot: Path | None,
    as_json: bool,
    gpu: str,
) -> None:
    """Score a length predictor, for each source and over all.

    Reads what `headway train` reads. Replies that were capped or cancelled are counted, not scored.
    """
    if model and leave_one_source_out:
        raise BadInput("--leave-one-source-out trains its own models, so it takes no --model")
    if plot:
        check_plot(plot)
    try:
        bundle = None if leave_one_source_out else Bundle.load(model or BUNDLED_DIRECTORY)
        outcomes, cut_short = _evaluate(files, bundle, gpu)
    except (BundleError, TrainingError) as error:
        raise BadInput(printable(str(error))) from error

    pooled = [outcome for source in outcomes.values() for outcome in source]
    if not pooled:
        raise BadInput("nothing to score: the files hold no reply that ran to its end")
    by_source = {name: score(source) for name, source in outcomes.items() if source}
    if as_json:
        sources = {name: scores._asdict() for name, scores in by_source.items()}
        report = {"all": score(pooled)._asdict(), "sources": sources, "cut_short": cut_short}
        click.echo(orjson.dumps(report, option=orjson.OPT_INDENT_2))
    else:
        _print_scores(by_source, score(pooled))
        if cut_short:
            click.echo(f"Not scored, because capped or cancelled: {cut_short:,}")
    if plot:
        _write_plot(pooled, plot)


def _print_scores(by_source: Mapping[str, Scores], pooled: Scores) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("source", overflow="fold")
    for heading in _COLUMNS:
        table.add_column(heading, justify="right", no_wrap=True)
    for rows, style in ((by_source, ""), ({"all": pooled}, "bold")):
        for name, scores in rows.items():
            cells = zip(_COLUMNS.values(), scores, strict=True)
            figures = ("-" if value is None else form.format(value) for form, value in cells)
            table.add_row(Text(printable(name)), *figures, style=style)
    Console().print(table)
    click.echo(_KEY)


def _evaluate(
    files: tuple[str, ...], bundle: Bundle | None, gpu: str
) -> tuple[dict[str, list[Outcome]], int]:
    """Outcomes by source, and how many replies were cut short. With no bundle, trains one for each source."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Reading", total=None)
        sources = read_examples(files, scanner_for(gpu))
        if bundle is None and len(sources) < 2:
            raise BadInput('--leave-one-source-out needs two sources: more files, or a "source" on each line')
        progress.update(task, description="Scoring" if bundle else "Training", total=len(sources))
        outcomes = {}
        for name, examples in sources.items():
            # From scratch, since the bundled model may have seen the source.
            outcomes[name] = outcomes_of(bundle or train(balance(without(name, sources))), examples)
            progress.advance(task)
    return outcomes, sum(example.cut_short for examples in sources.values() for example in examples)


def _write_plot(outcomes: list[Outcome], path: Path) -> None:
    from predictor.reliability import plot_reliability  # matplotlib is optional

    with writing(path):
        plot_reliability(outcomes, path)
