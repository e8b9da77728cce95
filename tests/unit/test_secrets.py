import html
import json
import random
import string
import time
from urllib.parse import quote, quote_plus

import pytest

from latbench.errors import BadInput
from latbench.manifest.reader import parse_spec
from latbench.protocol.config import ClientConfig
from latbench.protocol.keys import redact
from latbench.redaction import hide, literal_secrets, masked, masked_log, masked_spec, masked_value, without_signature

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
    assert redact(ClientConfig([], header_variables={"x-auth": "KEY"}), text) == shown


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


@pytest.mark.parametrize(
    "unit", ["token=[ ", "--a", "--token ", "://a:", "%25", "&amp;", 'token="', "eyJ-", "?a", "\\"]
)
def test_masking_takes_time_in_proportion_to_the_text(unit):
    began = time.process_time()
    masked(text := unit * (256_000 // len(unit)))
    hide("sk-0123456789", text[:1000])
    assert time.process_time() - began < 2


@pytest.mark.parametrize(
    "target",
    [
        {"url": "https://me:canary@llm.example"},
        {"url": "https://me:canary/a@llm.example"},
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


SECRET_NAMES = """
    X-Access-Key apikey api_key x-goog-api-key Ocp-Apim-Subscription-Key x-functions-key x-portkey-virtual-key Modal-Key
    Authorization Proxy-Authorization cf-aig-authorization Helicone-Auth X-Auth-Header Cookie X-Amz-Signature sig
    X-Amz-Credential X-Amz-Security-Token CF-Access-Client-Secret x-goog-iap-jwt-assertion passwd DB_PASS MYSQL_PWD
    HF_TOKEN HUGGING_FACE_HUB_TOKEN AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY OPENAI_API_KEY_PROD VLLM_API_KEY_2 api-keys
    clientSecret accessToken SENTRY_DSN AZURE_STORAGE_CONNECTION_STRING OTEL_EXPORTER_OTLP_HEADERS
""".split()
HARMLESS_NAMES = """
    max_tokens max-num-batched-tokens tokenizer tokenizer-mode hf-tokenizer TOKENIZERS_PARALLELISM eos_token
    stop_token_ids Idempotency-Key X-Routing-Key prompt_cache_key topologyKey x-session-id api-version ssl-keyfile
    secretName HF_TOKEN_PATH API_KEY_FILE OpenAI-Organization X-Author x-cache-bypass
""".split()


def places(name):
    """A value under this name, in each part of a spec that takes one."""
    variable = {"name": name, "value": "canary"}
    script = ["sh", "-c", f"{name}=canary run"]
    pod = {"spec": {"containers": [{"name": "side", "env": [variable]}]}}
    return [
        {"url": "https://llm.example", "headers": [variable]},
        {"url": f"https://llm.example/v1?a=1&{name}=canary&b=2"},
        {"url": "https://llm.example", "extraBody": {"extra_headers": {name: "canary"}}},
        {"vllm": {"model": "m", "args": [f"--{name}", "canary"]}},
        {"vllm": {"model": "m", "args": [f"--{name}=canary"]}},
        {"vllm": {"model": "m", "args": ["--config", json.dumps({name: "a canary"})]}},
        {"vllm": {"model": "m", "env": [variable]}},
        {"vllm": {"model": "m", "podTemplate": pod}},
        {"vllm": {"model": "m", "podTemplate": {"spec": {"containers": [{"name": "side", "command": script}]}}}},
    ]


def dumped(target, new):
    return parse_spec({"targets": [{"name": "a", **target}]}, new=new).model_dump(mode="json", exclude_none=True)


@pytest.mark.parametrize("name", SECRET_NAMES)
def test_a_secret_name_is_masked_in_every_place_and_refused_where_there_is_a_better_one(name):
    for target in places(name):
        spec = dumped(target, new=False)
        stored = masked_spec(spec)
        assert "canary" not in json.dumps(stored), target
        assert literal_secrets(spec) == ["canary"]
        assert masked_spec(stored) == stored
        parse_spec(stored, new=False)
    for target in places(name)[:2]:
        with pytest.raises(BadInput, match="would be stored with the result"):
            dumped(target, new=True)


@pytest.mark.parametrize("name", HARMLESS_NAMES)
def test_a_harmless_name_is_accepted_and_kept_in_every_place(name):
    for target in places(name):
        spec = dumped(target, new=True)
        assert masked_spec(spec) == spec


@pytest.mark.parametrize(
    "value",
    [
        "Bearer canary",
        "sk-proj-canary0123456789abcdefgh",
        "hf_canary0123456789abcdefgh",
        "eyJhbGciOiJIUzI1NiJ9.canary.c2ln",
        "https://canary@git.example/repo",
        "redis://:p@canary@cache:6379",
        "https://models.example/a.tar?sv=1&sig=canary",
        '{"provider": "openai", "api_key": "canary"}',
        "-----BEGIN RSA PRIVATE KEY----- canary -----END RSA PRIVATE KEY-----",
        "Cookie: theme=dark; session=canary",
    ],
)
def test_a_value_that_is_plainly_a_credential_is_masked_under_any_name(value):
    assert "canary" not in masked_value("SETTING", value)
    with pytest.raises(BadInput, match="X-Setting would be stored") as refusal:
        dumped({"url": "https://llm.example", "headers": [{"name": "X-Setting", "value": value}]}, new=True)
    assert "canary" not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pa/s#s@files.example/a.jsonl?sig=1", "https://files.example/a.jsonl"),
        ("https://me:p@ss@files.example/a.jsonl", "https://files.example/a.jsonl"),
        ("https://files.example:8443/set@main/a.jsonl", "https://files.example:8443/set@main/a.jsonl"),
    ],
)
def test_a_file_s_url_loses_its_login_and_query_and_keeps_its_path(url, shown):
    assert without_signature(url) == shown


def test_prompts_and_tool_definitions_in_a_request_body_are_not_taken_for_secrets():
    parameters = {"properties": {"password": {"type": "string"}}, "required": ["password"]}
    body = {"tools": [{"function": {"name": "log_in", "parameters": parameters}}], "stop": ["Next token: none"]}
    spec = dumped({"url": "https://llm.example", "extraBody": body}, new=True)
    assert masked_spec(spec) == spec
