import hashlib
import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from click.testing import CliRunner

from sidecar.cli import main
from sidecar.config import ConfigError, load_settings
from sidecar.config.reference import generated_files

DOCS = Path(__file__).parents[3] / "docs"
KEYS = {"CHAT_KEY": "c", "ETL_KEY": "e", "OPS_KEY": "o", "RESEARCH_KEY": "r"}


@pytest.fixture
def load(tmp_path):
    def load_text(text, flags=None, **environ):
        file = tmp_path / "h.yaml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(file, flags or {}, environ)

    return load_text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("queue:\n  max_reqests: 5", "2: queue.max_reqests: is not a setting; did you mean max_requests?"),
        ("tenants:\n- name: a\n  wieght: 2", "3: tenants[0].wieght: is not a setting; did you mean weight?"),
        ("queue:\nstretch: 2", "2: stretch: is not a setting here; did you mean queue.stretch?"),
        (
            "tenants:\n- name: a\n  class: urgent",
            "3: tenants[0].class: must be 'interactive', 'agent', 'standard' or",
        ),
        ("\nbackends:\n- name: a", "3: backends[0].url: is required"),
        ("slots: many", "1: slots: must be auto, or a whole number from 1"),
        ("timeouts: {drain_s: 30s}", "1: timeouts.drain_s: must be a number"),
        ("policy: fair\npolicy: sjf", "2: policy: is also set on line 1"),
        ("\npolicy: fiar", "2: policy: 'fiar' is not one of fifo"),
        ("tenants:\n- {name: a, keys: ['${NOPE}']}", "2: tenants[0].keys[0]: the environment variable NOPE"),
        (
            "tenants:\n- {name: a, keys: [s3cret]}\n- {name: b, keys: [s3cret]}",
            "3: tenants[1].keys[0]: this key",
        ),
        ("tenants:\n- {name: a, keys: s3cret}", "2: tenants[0].keys: must be a list"),
        ("tenants:\n- {name: a, keys: ['sha256:s3cret']}", "2: tenants[0].keys[0]: sha256: must be followed"),
        ("tenants:\n- {name: a, keys: [s3cret}", "2: not valid YAML"),
        ("anonymous: guest", "1: anonymous: no tenant is named 'guest'"),
        ("queue:\n\tstretch: 1", "indent with spaces, not tabs"),
        ("slots: 1\npolicy:\xa0fair\nqueue: {}", "holds no-break spaces"),
        ("policy:\xa0fair", "1: holds a no-break space"),
        ("slots: 1\npolicy\xa0: fair", "2: holds a no-break space"),
        ("queue:\n  max_requests:\xa05", "2: holds a no-break space"),
        ("queue:\n\xa0\xa0max_requests: 5", "2: holds a no-break space"),
        ("tenants:\n- name: a\n  keys:\n  - s3cret\xa0# ours", "4: holds a no-break space"),
        ("version: 2", "1: version: must be less than or equal to 1"),
        (f"tenants:\n- {{name: a, keys: ['sha256:{hashlib.sha256().hexdigest()}']}}", "of an empty key"),
        ("\nstate_dir: ~no-such-user/x", "2: state_dir: begins with ~"),
        ("admin_token: file:~no-such-user/x", "1: admin_token: begins with ~"),
        ("rules:\n- {class: batch, address: 10.8.0.1/16}", "2: rules[0].address: must be an address"),
        ("rules:\n- {class: batch, min_prompt_tokens: 9, max_prompt_tokens: 1}", "2: rules[0]: min_prompt"),
        ("admin_token: *s3cret", "1: not valid YAML"),
        ("tenants:\n- {name: a, keys: [{s3cret}]}", "2: tenants[0].keys[0]: "),
        ("a: &a [*a]", "an alias contains itself"),
    ],
)
def test_a_fault_is_named_by_line_with_its_fix_and_never_shows_a_key(load, text, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as raised:
        load(text)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_load(load, encoding):
    assert load("policy: sjf\r\nslots: 2\r\n".encode(encoding)).slots == 2


def test_text_stays_text(load):
    (tenant,) = load("tenants:\n- {name: no, keys: [0123, 'Pa$$word', 'a$b%c%{d}'], admin: yes}").tenants
    assert (tenant.name, tenant.admin) == ("no", True)
    assert [each.key.get_secret_value() for each in tenant.keys] == ["0123", "Pa$$word", "a$b%c%{d}"]


def test_a_key_file_is_found_beside_the_configuration(load, tmp_path):
    (tmp_path / "key").write_text("from-file\r\n")
    assert load("admin_token: file:key").admin_token.get_secret_value() == "from-file"


def test_a_class_keeps_its_other_defaults(load):
    batch = load("classes: {batch: {floor: 0.2}}").classes.batch
    assert (batch.floor, batch.max_wait_s, batch.weight) == (0.2, None, 20)


def test_variables_reach_into_sections_and_are_named_when_wrong(load):
    queue = load("queue: {stretch: 3, max_requests: 1}", HEADWAY_QUEUE_MAX_REQUESTS="7").queue
    assert (queue.stretch, queue.max_requests) == (3, 7)
    with pytest.raises(ConfigError, match="HEADWAY_SLOTS: must be auto"):
        load("", HEADWAY_SLOTS="0")


def test_variables_reach_a_class_and_one_that_names_the_release_is_ignored(load):
    text = "classes: {batch: {weight: 7}}"
    batch = load(text, HEADWAY_CLASSES_BATCH_FLOOR="0.3", HEADWAY_VERSION="0.1.0").classes.batch
    assert (batch.floor, batch.weight) == (0.3, 7)
    with pytest.raises(ConfigError, match="HEADWAY_CLASSES_BATCH_FLOOR: must be"):
        load(text, HEADWAY_CLASSES_BATCH_FLOOR="9")


def test_several_anchors_merge_and_the_first_wins(load):
    text = "tenants:\n- &a {name: a, weight: 2}\n- &b {name: b, weight: 3, admin: true}\n"
    tenant = load(text + "- {<<: [*a, *b], name: c}").tenants[2]
    assert (tenant.name, tenant.weight, tenant.admin) == ("c", 2, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("predictor: nowhere:Thing", "h.yaml:1: predictor: cannot load"),
        ("model: nowhere", "h.yaml:1: model: is not a directory"),
        (
            "backends:\n- {url: 'https://localhost:1', ca_file: no.pem}",
            "h.yaml:2: backends[0].ca_file: is not",
        ),
    ],
)
def test_what_would_stop_serve_from_starting_is_a_fault(load, text, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(text)


def test_check_prints_the_settings_without_secrets():
    arguments = ["config", "check", "--json", str(DOCS / "headway.example.yaml")]
    result = CliRunner().invoke(main, arguments, env=KEYS | {"CHAT_KEY": "s3cret"})
    assert json.loads(result.output)["tenants"][0]["class"] == "interactive"
    assert "s3cret" not in result.output
    assert CliRunner().invoke(main, arguments).exit_code == 2


def test_the_generated_reference_is_current():
    for path, text in generated_files(DOCS).items():
        assert path.read_text() == text, "run `python -m sidecar.config.reference`"


def test_every_example_in_the_docs_loads_and_fits_the_schema(load):
    schema = json.loads((DOCS / "headway.schema.json").read_text())
    files = DOCS / "headway.example.yaml", DOCS.parent / "k8s" / "sidecar" / "headway.yaml"
    examples = [file.read_text() for file in files]
    for page in DOCS.glob("*.md"):
        examples += re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
    assert len(examples) > 2
    for example in examples:
        load(example, **KEYS)
        jsonschema.validate(yaml.safe_load(example), schema)
