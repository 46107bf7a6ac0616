"""The whole program, on a real llama-server. guidellm needs PyTorch, so a script takes its place."""

import os
import subprocess
import sys

import pytest

from testbed import servers

GUIDELLM = """
import json, re, sys, httpx

url = re.search(r"target=([^,]+)", " ".join(sys.argv))[1] + "/v1/chat/completions"
answered = []
for ask in map(json.loads, open("workload.jsonl")):
    messages = [{"role": "user", "content": ask["prompt"]}]
    body = {"messages": messages, "max_tokens": ask["output_tokens_count"], "ignore_eos": True}
    usage = httpx.post(url, json=body | {"model": "smol"}, timeout=120).json()["usage"]
    answered.append(usage | {"output_tokens": usage["completion_tokens"] + EXTRA})
requests = {"successful": answered, "errored": [], "incomplete": []}
json.dump({"benchmarks": [{"requests": requests}]}, open("report.json", "w"))
"""


@pytest.mark.parametrize("extra_tokens", [0, 1])
def test_it_fails_only_if_the_counts_differ(real_servers, pytestconfig, tmp_path, extra_tokens):
    for part in servers.INSTALL_DIR.iterdir():
        if not part.name.startswith("guidellm"):
            (tmp_path / part.name).symlink_to(part)
    program = tmp_path / "guidellm-0.8.1" / "bin" / "guidellm"
    program.parent.mkdir(parents=True)
    program.write_text(f"#!{sys.executable}\nEXTRA = {extra_tokens}{GUIDELLM}")
    program.chmod(0o755)
    ran = subprocess.run(
        [sys.executable, "-m", "benchmarks.outside_load", "--requests=2"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"REAL_SERVERS_DIR": str(tmp_path), "PIP_NO_INDEX": "1"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == extra_tokens, ran.stdout + ran.stderr
    assert ("are not in guidellm, direct" in ran.stderr) == bool(extra_tokens)
