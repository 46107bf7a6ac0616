import gzip
import json

from click.testing import CliRunner

from sidecar.cli import main

ESSAY = "Write a 2,000-word essay about tides."


def predict(*bodies, options=(), encode=bytes):
    lines = "\n".join(map(json.dumps, bodies)).encode()
    return CliRunner().invoke(main, ["predict", "-", *options], input=encode(lines))


def test_writes_a_forecast_a_line_in_order_and_within_the_limit():
    result = predict(
        {"messages": [{"role": "user", "content": "Hello"}]},
        {"prompt": ESSAY},
        {"prompt": ESSAY, "max_tokens": 64},
    )
    greeting, essay, capped = map(json.loads, result.stdout.splitlines())

    assert greeting["mean"] < 100 < 800 < essay["mean"]
    assert capped == {"p10": 64, "p50": 64, "p90": 64, "mean": 64}


def test_reads_gzip_from_stdin():
    assert json.loads(predict({"prompt": ESSAY}, encode=gzip.compress).stdout)["p50"] > 800


def test_a_bad_line_is_named_and_the_lines_before_it_are_kept():
    result = predict({"prompt": ""}, {"text": "hi"})
    assert (result.exit_code, len(result.stdout.splitlines())) == (2, 1)
    assert result.stderr.startswith('Error: stdin, line 2: expected "messages"')


def test_a_folder_without_a_model_is_bad_input(tmp_path):
    result = predict({"prompt": "hi"}, options=["--model", str(tmp_path)])
    assert result.exit_code == 2
    assert result.stderr == f"Error: cannot read {tmp_path / 'manifest.json'}: No such file or directory\n"
