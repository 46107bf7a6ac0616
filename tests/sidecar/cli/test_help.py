import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from sidecar.cli import main


def test_the_help_lists_every_command_and_imports_none():
    script = "import sys, sidecar.cli as c; c.main(['--help'], standalone_mode=False); print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    *help_lines, modules = output.splitlines()
    listed = [line.split()[0] for line in help_lines[help_lines.index("Commands:") + 1 :]]
    assert listed == main.list_commands(click.Context(main))
    assert {name for name in modules.split() if name.startswith("sidecar.")} == {"sidecar.cli"}


@pytest.mark.parametrize("command", ["simulate", "eval"])
def test_a_plot_without_matplotlib_is_refused_before_any_input_is_read(command, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = CliRunner().invoke(main, [command, str(tmp_path / "absent"), "--plot", str(tmp_path / "a.png")])
    assert result.exit_code == 2
    assert "headway[plot]" in result.output


def test_it_names_every_option_and_each_command_exists():
    context = click.Context(main, **main.context_settings)
    help_text = main.get_help(context)
    assert all(flag in help_text for option in main.get_params(context) for flag in option.opts)
    assert all(main.get_command(context, name).name == name for name in main.list_commands(context))
