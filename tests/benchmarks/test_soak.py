import subprocess
import sys


def test_a_short_soak_breaks_no_promise(pytestconfig):
    command = [sys.executable, "-m", "benchmarks.soak", "--requests=1500"]
    ran = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "Violations: 0" in ran.stdout
    assert int(ran.stdout.split()[0].replace(",", "")) >= 1500
