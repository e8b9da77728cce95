import html
import json
import random
import string
import time
from urllib.parse import quote, quote_plus

import pytest

from latbench.errors import BadInput
from latbench.manifest import parse_spec
from latbench.masking import masked, masked_log, masked_spec
from latbench.planning.orders import Route
from latbench.wire.keys import hide, redact

ESCAPES = [
    str,
    repr,
    str.upper,
    json.dumps,
    html.escape,
    quote_plus,
    lambda text: quote(text, safe=""),
    lambda text: json.dumps(text).replace("/", "\\/").replace("+", "\\u002B").replace("&", "\\u0026"),
]


def pieces(text):
    letters = "".join(filter(str.isalnum, text.lower()))
    return {letters[at : at + 8] for at in range(len(letters) - 7)}


@pytest.mark.parametrize("seed", range(4))
def test_no_eight_characters_of_a_key_survive_however_it_is_escaped_or_cut(seed):
    draw = random.Random(seed)
    for _ in range(200):
        words = ("".join(draw.choices(string.ascii_letters + string.digits, k=draw.randint(9, 20))) for _ in range(3))
        key = draw.choice("-_/+=\"'<& ").join(words)
        escape = draw.choice(ESCAPES)
        echo = escape(escape(key)) if draw.random() < 0.3 else escape(key)
        cut = echo[draw.randrange(5) : draw.randint(20, 2 * len(echo))]
        shown = hide(key, f"« {cut} »")
        assert not pieces(key) & pieces(shown), (key, shown)
        assert shown.startswith("« ") and shown.endswith(" »") and "[hidden]" in shown


@pytest.mark.parametrize(
    ("value", "text", "shown"),
    [
        ("sk-0123456789", "Bearer sk-0123456789 is wrong", "Bearer [hidden] is wrong"),
        ("sk-0123456789", "x" * 995 + "sk-0123456789", "x" * 995 + "[hidd"),
        ("Token abcdef", "no such key: abcdef", "no such key: [hidden]"),
        ("p@$$w!", "p@$$w! is wrong", "[hidden] is wrong"),
        ("EMPTY", "the list is EMPTY", "the list is EMPTY"),
    ],
)
def test_a_servers_text_is_kept_but_for_the_key(monkeypatch, value, text, shown):
    monkeypatch.setenv("KEY", value)
    assert redact(Route([], True, header_variables={"x-auth": "KEY"}), text) == shown


def test_a_stored_spec_is_valid_and_holds_no_literal_credential():
    env = [
        {"name": "HF_TOKEN", "value": "canary"},
        {"name": "HTTPS_PROXY", "value": "http://me:canary@proxy"},
        {"name": "VLLM_API_KEY", "valueFrom": {"secretKeyRef": {"name": "llm", "key": "token"}}},
        {"name": "VLLM_LOGGING_LEVEL", "value": "DEBUG"},
    ]
    args = ["--api-key", "canary", "canary", "--max-num-batched-tokens", "8192", "--hf-token=canary"]
    template = {"spec": {"containers": [{"name": "side", "env": env, "command": ["sh", "-c", "TOKEN=canary run"]}]}}
    spec = {
        "targets": [{"name": "a", "vllm": {"model": "m", "args": args, "env": env, "podTemplate": template}}],
        "workload": {"dataset": {"url": "https://me:canary@files.example/a.jsonl?signature=canary"}},
        "podTemplate": template,
    }
    stored = masked_spec(parse_spec(spec).model_dump(mode="json", exclude_none=True))
    assert "canary" not in json.dumps(stored)
    vllm = parse_spec(stored).targets[0].vllm
    assert (vllm.args[3:5], vllm.env[2:]) == (args[3:5], env[2:])


def test_a_log_loses_the_keys_that_its_container_spells_out_and_any_that_are_named():
    container = {"args": ["--api-key", "canary-1"], "env": [{"name": "HF_TOKEN", "value": "canary-2"}]}
    log = "canary-1 and canary-2 were refused\n{'api_key': ['canary-3']}\nAuthorization: Bearer canary-4"
    assert masked_log(log, container) == "*** and *** were refused\n{'api_key': ***}\nAuthorization: Bearer ***"


@pytest.mark.parametrize("unit", ["token=[ ", "--a", "--token ", "://a:", "%25", "&amp;", "\\"])
def test_masking_takes_time_in_proportion_to_the_text(unit):
    began = time.process_time()
    masked(text := unit * (256_000 // len(unit)))
    hide("sk-0123456789", text[:1000])
    assert time.process_time() - began < 2


@pytest.mark.parametrize(
    "target",
    [
        {"url": "https://me:canary@llm.example"},
        {"url": "https://llm.example/v1?api_key=canary"},
        {"url": "https://llm.example", "headers": [{"name": "Authorization", "value": "canary"}]},
        {"url": "https://llm.example", "apiKey": "canary"},
        {"url": "https://llm.example", "apiKey": {"env": "sk-canary"}},
    ],
)
def test_a_key_written_into_a_target_is_refused_without_being_repeated(target):
    with pytest.raises(BadInput) as refusal:
        parse_spec({"targets": [{"name": "a", **target}]})
    assert "canary" not in str(refusal.value)
