"""A short run of bench/gate_study.py. The seeds are fixed, so these cannot flake."""

import runpy
from pathlib import Path
from types import SimpleNamespace

study = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "bench/gate_study.py")))
NOISE = study.normal(0.02)


def test_false_alarms_come_on_at_most_one_night_in_two_hundred_even_with_heavy_tails():
    assert study.red_share(range(800), 0, study.heavy_tailed) <= 0.005
    assert study.red_share(range(100), 0, NOISE, figures=100) <= 0.005


def test_a_new_schedule_is_seldom_red_and_seldom_measured_twice():
    shares, twice = study.follow([study.Nights(seed, study.heavy_tailed) for seed in range(60)], 20)
    assert sum(shares) / len(shares) <= 0.005 and 0 < twice <= 0.1


def test_slowdowns_are_caught_on_the_first_night():
    assert study.red_share(range(400), 0.15, NOISE) >= 0.99
    assert study.red_share(range(400), 0.10, NOISE) >= 0.75


def test_an_outlier_in_the_history_does_not_blind_the_gate():
    assert study.red_share(range(200), 0.15, NOISE, past=[0] * 10 + [0.5] + [0] * 9) >= 0.98


def test_a_slow_drift_is_caught_before_it_totals_a_fifth():
    assert max(study.drift_when_caught(range(40))) < 0.2
    assert max(study.drift_when_caught(range(100), steady_nights=1)) < 0.2


def test_a_long_history_learns_that_the_noise_has_heavy_tails():
    schedules = [study.Nights(seed, study.heavy_tailed).given([0] * 100) for seed in range(250)]
    assert study.follow(schedules, 1)[1] < 0.05
