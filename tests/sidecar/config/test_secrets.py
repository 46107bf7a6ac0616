"""Variables are expanded as a shell would, and what is left of one is never a secret."""

import json
import os
import random
import string
import subprocess

import pytest

from sidecar.config import ConfigError, Settings, load_settings

ENVIRON = {"SET": "s3cret", "EMPTY": "", "BLANK": "  "}
PLACES = {
    "tenants[0].keys[0]": "tenants: [{name: a, keys: [%s]}]",
    "tenants[0].keys[0].key": "tenants: [{name: a, keys: [{key: %s, delegate: true}]}]",
    "admin_token": "admin_token: %s",
    "backends[0].api_key": "backends: [{url: 'http://localhost:1', api_key: %s}]",
    "redis": "redis: %s",
}
UNEXPANDED = [
    "$SET",
    "$team_key",
    "$K8S_TOKEN",
    "${{ secrets.KEY }}",
    "sk-$SET",
    "$(SET)",
    "%SET%",
    "$env:SET",
    "{{ .Values.key }}",
]


@pytest.fixture
def load(tmp_path):
    def load_text(text, flags=None, **environ):
        (file := tmp_path / "h.yaml").write_text(text)
        return load_settings(file, flags or {}, ENVIRON | environ)

    return load_text


@pytest.mark.skipif(os.name != "posix", reason="needs sh")
@pytest.mark.parametrize("name", ["SET", "EMPTY", "UNSET"])
@pytest.mark.parametrize("rest", [":-d", "-d", ":-", ":=d", "=d", ":+d", "+d", ":?why", "?why", ":-${SET}x"])
def test_each_form_gives_what_the_shell_gives(load, name, rest):
    text = f"<${{{name}{rest}}}>"
    shell = subprocess.run(
        ["/bin/sh", "-c", f'printf %s "{text}"'], env=ENVIRON, capture_output=True, text=True
    )
    if shell.returncode:
        with pytest.raises(ConfigError, match=rf"h.yaml:1: admin_token: .* {name} is .*\(why\)"):
            load(f"admin_token: '{text}'")
    else:
        assert load(f"admin_token: '{text}'").admin_token.get_secret_value() == shell.stdout


def test_an_escape_keeps_the_text_and_a_value_is_not_expanded_again(load):
    text = "rules: [{class: batch, prompt_prefix: '$${A} $${B:-c} $${d.e} $5 ${ODD}'}]"
    assert load(text, ODD="${SET}").rules[0].prompt_prefix == "${A} ${B:-c} ${d.e} $5 ${SET}"


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "text",
    ["", " ", "${UNSET:-}", "${EMPTY-d}", "${BLANK}", "$${SET}", "${SET", "${SET%x}", "${}", *UNEXPANDED],
)
def test_an_empty_or_unexpanded_secret_is_refused_in_the_file(load, place, text):
    with pytest.raises(ConfigError) as raised:
        load(PLACES[place] % json.dumps(text))
    assert f"h.yaml:1: {place}" in str(raised.value) and "s3cret" not in str(raised.value)


@pytest.mark.parametrize("text", ["${SET}", "${SET:-}", *UNEXPANDED])
def test_an_unexpanded_secret_is_refused_from_every_other_source(load, tmp_path, text):
    (tmp_path / "token").write_text(text)
    for source, attempt in {
        "HEADWAY_ADMIN_TOKEN": lambda: load("", HEADWAY_ADMIN_TOKEN=text),
        "admin_token": lambda: load("admin_token: file:token"),
        "api_key": lambda: load(PLACES["backends[0].api_key"] % "'${KEY}'", KEY=text),
        "--redis": lambda: load("", {"redis": text}),
    }.items():
        with pytest.raises(ConfigError, match=f"{source}: looks like a variable"):
            attempt()


def test_an_unexpanded_password_in_a_redis_url_is_refused(load):
    with pytest.raises(ConfigError, match="looks like a variable"):
        load("redis: redis://:$REDIS_PASSWORD@localhost")


@pytest.mark.parametrize(
    "key",
    [
        "$Xk29fjQpL0aZ",
        "%Xk29fjQpL0aZ%",
        "$uperSecret1",
        "k3!$QZ#v8",
        "a7$(x!9)Lm",
        "r4${Tq8",
        "r4$${Tq8",
        "$2b$12$AB/cd",
    ],
)
def test_a_real_key_may_hold_the_signs_of_a_variable(load, key):
    assert load(f"admin_token: '{key}'").admin_token.get_secret_value() == key


@pytest.mark.parametrize("symbols", ["$%", "!@#$%^&*", string.punctuation])
def test_generated_passwords_are_accepted(symbols):
    draw, alphabet = random.Random(0), string.ascii_letters + string.digits + symbols
    for first in "$%a" * 500:
        Settings(admin_token=first + "".join(draw.choices(alphabet, k=15)))
