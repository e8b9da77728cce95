"""Synthetic images: that they decode, differ and follow the spec."""

import io
from base64 import b64decode

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from latbench.plan.commands import WorkerConfig
from latbench.plan.images import image_url
from latbench.plan.input_data import InputData
from latbench.plan.planner import Planner
from latbench.plan.requests import first_request
from latbench.spec.benchmark import BenchmarkSpec


def decoded(url):
    return Image.open(io.BytesIO(b64decode(url.removeprefix("data:image/jpeg;base64,"), validate=True)))


def urls_by_stage(images, stage=(), requests=40):
    load = {"stages": [{"rate": 1, **dict(stage)}]}
    spec = {"targets": [{"name": "t", "url": "http://127.0.0.1"}], "workload": {"images": images}, "load": load}
    planner, found = Planner(BenchmarkSpec.model_validate(spec), InputData()), {}
    for each in planner.stages():
        group = planner.stage_group([each], 0)
        made = [first_request(group, group.periods[1], n, WorkerConfig(0, 1, [], False)) for n in range(requests)]
        contents = [request.messages[0]["content"] if request.images else [] for request in made]
        found[each.name] = [[part["image_url"]["url"] for part in content[1:]] for content in contents]
    return found


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 2**60), st.integers(64, 900), st.integers(64, 900))
def test_an_image_of_any_size_decodes_with_detail_in_every_tile(number, width, height):
    image = decoded(image_url(number, width, height))
    assert image.size == (width, height)
    # A decoder fills a tile that it cannot read with grey.
    pixels = np.asarray(image.convert("L"))[: height // 16 * 16, : width // 16 * 16]
    assert np.ptp(pixels.reshape(height // 16, 16, width // 16, 16), axis=(1, 3)).min() > 10


def test_images_differ_in_their_pixels_whichever_digit_of_their_numbers_differs():
    numbers = {*range(200), *(1 << bit for bit in range(49))}
    assert len({decoded(image_url(number, 64, 64)).tobytes() for number in numbers}) == len(numbers)


def test_every_image_is_new_while_counts_and_sizes_repeat_in_every_run():
    sides = {"distribution": "Uniform", "min": 64, "max": 200}
    images = {"count": {"distribution": "Uniform", "max": 3}, "width": sides, "height": 80}
    first, second = (urls_by_stage(images)["rate-1"] for _ in "12")
    everything = [url for urls in first + second for url in urls]
    assert len(set(everything)) == len(everything)
    sizes, sizes_again = ([[decoded(url).size for url in urls] for urls in run] for run in (first, second))
    assert sizes == sizes_again
    assert {len(each) for each in sizes} == {1, 2, 3}
    assert {height for each in sizes for _, height in each} == {80}


def test_distinct_limits_the_different_images():
    images = {"distinct": 3, "width": {"distribution": "Uniform", "min": 64, "max": 200}}
    assert len({url for [url] in urls_by_stage(images)["rate-1"]}) == 3


@pytest.mark.parametrize(
    ("sweep", "sizes"),
    [
        ({"imageCount": [0, 3]}, {"image-count-0": [], "image-count-3": [(96, 64)] * 3}),
        ({"imageSize": [128]}, {"image-size-128": [(128, 128)] * 2}),
    ],
)
def test_a_sweep_keeps_the_workloads_other_image_fields(sweep, sizes):
    found = urls_by_stage({"count": 2, "width": 96, "height": 64}, {"sweep": sweep}, requests=1)
    assert {name: [decoded(url).size for url in urls] for name, [urls] in found.items()} == sizes
