import base64
import gzip

import pytest

from latbench.driver import Measurements
from latbench.errors import CannotMeasure
from latbench.kube.storage import pack_measurements, unpack_measurements
from latbench.result.run import TargetResult
from latbench.result.stage import Failure
from support.stage_hand import stage


@pytest.mark.parametrize(
    ("start", "item", "end"),
    [
        (b'"stages":[', b"{}", b"]"),
        (b'"stages":[', b"1", b"]"),
        (b'"stages": [ ', b"{ } ", b"]"),
        (b'"stages":[', b'""', b"]"),
        (b'"server":{"replicas":[', b'{"name":""}', b"]}"),
    ],
)
def test_a_few_bytes_that_would_take_gigabytes_to_parse_are_refused_unparsed(monkeypatch, start, item, end):
    text = b'{"target":{"name":"a",%b%b%b}}' % (start, b",".join([item] * 1_000_000), end)
    content = {"measurements.json.gz": base64.b64encode(gzip.compress(text, 1)).decode()}
    monkeypatch.setattr(Measurements, "model_validate_json", lambda _: pytest.fail("it was parsed"))
    with pytest.raises(CannotMeasure, match="was altered"):
        unpack_measurements({"metadata": {"name": "measurements"}, "binaryData": content})


def test_a_servers_text_counts_as_one_value_whatever_it_holds():
    errors = [Failure(kind="HTTP 500", count=1, example='{"\\,{' * 200)] * 10
    saved = Measurements(target=TargetResult(name="a", stages=[stage(errors=errors)] * 40))
    assert unpack_measurements(pack_measurements(saved)) == saved
