import pytest

from sidecar.cli.errors import BadInput
from sidecar.simulate.files import read_file


def test_a_trace_saved_as_utf_16_is_told_so(tmp_path):
    (path := tmp_path / "trace.csv").write_text("arrival_s,input_tokens,output_tokens\n0,1,1", "utf-16")
    with pytest.raises(BadInput, match="line 1: the file is UTF-16"):
        read_file(str(path))
