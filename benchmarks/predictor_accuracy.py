"""The model card's scores.

    python -m benchmarks.predictor_accuracy TEST_DIR [--hide-names] [--left-out-of TRAIN_DIR]

This is `headway eval` with the real-prompt files pooled, and two harder conditions.
"""

from pathlib import Path

import click

from benchmarks.conversations import REAL_PROMPT_FILES
from predictor.bundle import Bundle
from predictor.evaluation import outcomes_of, train_without
from predictor.manifest import BUNDLED_DIRECTORY
from predictor.scoring import score
from sidecar.cli.eval import print_scores
from sidecar.tools.examples import read_examples

_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.argument("test_dir", type=_DIRECTORY)
@click.option("--hide-names", is_flag=True, help="Forecast as if no model's name were known.")
@click.option("--left-out-of", type=_DIRECTORY, help="For each source, train on this folder's other sources.")
def main(test_dir: Path, hide_names: bool, left_out_of: Path | None) -> None:
    training = read_examples(sorted(left_out_of.glob("*.jsonl*"))) if left_out_of else None
    outcomes = {}
    for source, examples in read_examples(sorted(test_dir.glob("*.jsonl*"))).items():
        if hide_names:
            examples = [row._replace(features=row.features._replace(model="")) for row in examples]
        bundle = train_without(source, training) if training else Bundle.load(BUNDLED_DIRECTORY)
        outcomes[source] = outcomes_of(bundle, examples)
    pools = {"real prompts": REAL_PROMPT_FILES, "all": tuple(outcomes)}
    print_scores(
        {source: score(rows) for source, rows in outcomes.items()},
        {name: score([row for source in pool for row in outcomes[source]]) for name, pool in pools.items()},
    )


if __name__ == "__main__":
    main()
