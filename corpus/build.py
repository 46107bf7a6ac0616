"""Fetches the public sources of the bundled model, and writes them as training and test files."""

from pathlib import Path

import click

from corpus.repository import Repository, SourceError, Store
from corpus.rows import CountTokens, rows, write
from corpus.sources import SOURCES

HOST = "https://github.com"
TOKENIZER = "FacebookAI/xlm-roberta-base"
TOKENIZER_REVISION = "e73636d4f797dec63c3081bb6ed5c7b0bb3f2089"


def load_token_counter() -> CountTokens:
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise click.ClickException("counting tokens needs `pip install '.[corpus]'`") from error
    tokenizer = Tokenizer.from_pretrained(TOKENIZER, revision=TOKENIZER_REVISION).compile()
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False).ids)


@click.command(help=f"{__doc__} With no SOURCE, it builds them all.")
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(SOURCES)), metavar="[SOURCE]...")
@click.option(
    "--local",
    metavar="PATTERN",
    help="Fetch nothing, and read the git directories at this path, such as 'clones/{owner}/{name}/.git'.",
)
@click.option("--skip-missing", is_flag=True, help="Go on without files whose content a repository lacks.")
def main(out: Path, names: tuple[str, ...], local: str | None, skip_missing: bool) -> None:
    count_tokens = load_token_counter()
    store = Store(local or f"{out}/git/{{owner}}/{{name}}", None if local else HOST, skip_missing)
    failed = []
    for name in names or SOURCES:
        source = SOURCES[name]
        answers = source.convert(Repository(store, source.repository, source.commit))
        try:
            counts = write(out, name, rows(name, answers, count_tokens, source.share))
        except SourceError as error:
            click.echo(f"{name}: {error}", err=True)
            failed.append(name)
        else:
            click.echo(f"{name}: {counts['lengths']} rows to train on, {counts['test']} to test on")
    if failed:
        raise click.ClickException(f"not built: {' '.join(failed)}")


if __name__ == "__main__":
    main()
