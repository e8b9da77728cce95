import json

from latbench.kube.channel import ControlChannel

# A run carries these keys across an upgrade of the operator.
STORED = {
    "surroundings": {"urls": ["http://a"], "pods": {}, "cancel": False},
    "seen": {"a": {"uid": "1", "deaths": 2, "downtime": {"how": "exit code 1", "start": 5.0}}},
    "claim": "coordinator",
}


def config_map(values):
    return {"data": {key: json.dumps(value) for key, value in values.items()}}


def test_the_stored_keys_are_read_and_written_back_unchanged():
    content = ControlChannel.read(config_map(STORED)).content()
    assert {key: json.loads(text) for key, text in content["data"].items()} == STORED


def test_the_run_config_keeps_its_stored_key():
    assert "assignment" in [field.alias for field in ControlChannel.model_fields.values()]


def test_a_key_that_is_unknown_or_does_not_parse_counts_as_absent():
    channel = ControlChannel.read(config_map({"surroundings": 3, "later": 1, "finished": True}))
    assert channel.content() == config_map({"finished": True})
