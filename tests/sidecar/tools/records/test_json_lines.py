import codecs
import gzip
import json

import pytest

from sidecar.errors import BadInput
from sidecar.tools.examples import read_examples
from sidecar.tools.records import read_records

UNTIDY = codecs.BOM_UTF8 + '{"n": "один\u2028"}\r\n\r\n  \n{"n": 2}'.encode()


@pytest.mark.parametrize("content", [UNTIDY, gzip.compress(UNTIDY)], ids=["plain", "gzip"])
def test_reads_a_bom_crlf_and_blank_lines_whatever_the_files_name(tmp_path, content):
    path = tmp_path / "data"
    path.write_bytes(content)
    found = [(record.body, record.line) for record in read_records([path])]
    assert found == [({"n": "один\u2028"}, 1), ({"n": 2}, 4)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n{oops}\n", "data.jsonl, line 2: not valid JSON"),
        (b"[1]", "line 1: expected a JSON object"),
        (b'{"prompt": "hi", "max_tokens": "5"}', 'line 1: "max_tokens" must be a number'),
        (b'{"prompt": "hi", "options": {"num_predict": "5"}}', '"num_predict" must be a number'),
        (b'{"prompt": "\xff"}', "line 1: not UTF-8 text"),
        ('{"prompt": "hi"}'.encode("utf-16"), "line 1: not UTF-8 text; save the file as UTF-8"),
        (gzip.compress(b'{"prompt": "hi", "output_tokens": 1}\n' * 99)[:-12], "damaged gzip data"),
        (b'{"output_tokens": 1}', 'line 1: expected "messages"'),
        (b'{"prompt": "hi"}', 'line 1: "output_tokens" is missing'),
        (b'{"prompt": "hi", "output_tokens": "9"}', "must be a number"),
        (b'{"prompt": "hi", "output_tokens": true}', "must be a number"),
        (b'{"prompt": "hi", "output_tokens": -1}', "zero or more"),
        (b'{"prompt": "hi", "output_tokens": 1e300}', "is over 10,000,000"),
    ],
)
def test_a_bad_line_is_named(tmp_path, content, cause):
    (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        read_examples([tmp_path / "data.jsonl"])


def test_a_missing_file_is_named_in_one_inert_line(tmp_path):
    with pytest.raises(BadInput, match=r"a\\n\\x1b\[2J: No such file"):
        list(read_records([tmp_path / "a\n\x1b[2J"]))


def test_examples_are_grouped_by_source_and_know_when_they_were_cut_short(tmp_path):
    extras = [
        {},
        {"max_tokens": 51},
        {"max_tokens": 50},
        {"finish_reason": "cancelled"},
        {"source": "rag", "group": 0},
    ]
    path = tmp_path / "chat.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": "hi", "output_tokens": 50, **extra}) for extra in extras))
    sources = read_examples([path])

    assert [example.cut_short for example in sources["chat"]] == [False, False, True, True]
    assert [example.group for example in sources["rag"]] == ["0"]
