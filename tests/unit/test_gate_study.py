"""A short run of bench/gate_study.py. The seeds are fixed, so these cannot flake."""

import runpy
from pathlib import Path
from types import SimpleNamespace

study = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "bench/gate_study.py")))
NOISE = study.normal(0.02)


def test_false_alarms_come_on_at_most_one_night_in_a_hundred():
    assert study.red_share(1500, 0, NOISE) <= 0.01
    assert study.red_share(200, 0, NOISE, figures=100) <= 0.01


def test_slowdowns_are_caught_on_the_first_night():
    assert study.red_share(400, 0.15, NOISE) >= 0.99
    assert study.red_share(800, 0.10, NOISE) >= 0.80


def test_an_outlier_in_the_history_does_not_blind_the_gate():
    assert study.red_share(200, 0.15, NOISE, past=[0] * 10 + [0.5] + [0] * 9) >= 0.98


def test_a_slow_drift_is_caught_before_it_totals_a_fifth():
    assert max(study.drift_when_caught(40)) < 0.2
    assert max(study.drift_when_caught(100, steady_nights=1)) < 0.2


def test_a_long_history_learns_that_the_noise_has_heavy_tails():
    assert study.red_share(250, 0, study.heavy_tailed, past=[0] * 100) < 0.05
