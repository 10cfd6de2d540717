"""Which times are strays."""

import numpy as np
import pytest

from dist_gnn.store.time_spread import TimeSpread

DAY = 86_400e6
START = 19_723 * DAY  # 2024
YEAR_9999 = 2_932_896 * DAY

# From even chances to shares of the span.
SHAPES = {
    "steady": lambda even: even,
    "grows a hundredfold": lambda even: np.log1p(99 * even) / np.log(100),
    "shrinks a hundredfold": lambda even: 1 - np.log1p(99 * even) / np.log(100),
    "jumps a hundredfold": lambda even: np.interp(even, [0, 1 / 101, 1], [0, 0.5, 1]),
    "is quiet for long": lambda even: even + 3 * (even > 0.5),
    "is quiet soon after its start": lambda even: even + 3 * (even > 0.02),
    "has just resumed": lambda even: even + 3 * (even > 0.98),
}


def draws(shape):
    for seed in range(12):
        random = np.random.default_rng(seed)
        days = random.choice([60, 365, 1000]) * SHAPES[shape](random.random(random.choice([3000, 20_000])))
        times = START + DAY * (np.floor(days) if seed % 2 else days)
        yield random, *(("date", 1), ("number", 1e6))[seed % 4 // 2], times


@pytest.mark.parametrize("shape", SHAPES)
def test_strays_move_neither_end_and_real_rows_are_no_strays(shape):
    for random, kind, unit, times in draws(shape):
        first, last = times.min(), times.max()
        clean = TimeSpread.from_times(kind, [times / unit])
        assert clean.usual == (first / unit, last / unit)
        far = (last - first) * random.uniform(1, 3, 6)
        for strays in ([0], [YEAR_9999], [0] * 12, last + far, first - far, [0, last + far[0], YEAR_9999]):
            assert clean.with_times([np.array(strays) / unit]).usual == clean.usual, strays


def test_a_year_that_is_mistyped_early_in_the_year_is_a_stray():
    times = START + DAY * (np.arange(3000) % 366)
    assert TimeSpread.from_times("date", [times, np.array([START + 380 * DAY])]).usual == (
        START,
        START + 365 * DAY,
    )


@pytest.mark.parametrize("days", [np.arange(12) * 10, np.full(30, 60)])
def test_many_rows_with_next_years_date_are_strays(days):
    times = START + DAY * (np.arange(3000) % 120)
    assert TimeSpread.from_times("date", [times, START + DAY * (366 + days)]).usual == (
        START,
        START + 119 * DAY,
    )


def test_placeholders_far_out_do_not_hide_a_nearer_typo():
    times = START + DAY * (np.arange(3000) % 120)
    years = START - 365 * DAY * np.arange(1, 21)
    for strays in ([0] * 40 + [years[0]], [YEAR_9999] * 40 + [START + 400 * DAY], years):
        assert TimeSpread.from_times("date", [times, np.array(strays)]).usual == (START, START + 119 * DAY)
    pilot = years[0] + DAY * (np.arange(60) % 10)
    assert TimeSpread.from_times("date", [times, pilot, np.zeros(80)]).usual[0] == years[0]


def test_the_first_row_after_a_weekend_or_a_closed_season_is_no_stray():
    for period, active in ((7, 5), (365, 180)):
        days = np.arange(8 * period)
        days = np.append(days[days % period < active].repeat(20), 8 * period)
        assert TimeSpread.from_times("number", [days * 1.0]).usual == (0, 8 * period)


def test_the_order_of_the_rows_does_not_matter():
    times = np.random.default_rng(0).exponential(DAY, 30_000)
    whole = TimeSpread.from_times("date", [times])
    for pieces in (np.split(times, 10), np.split(np.sort(times), 30)):
        assert np.array_equal(TimeSpread.from_times("date", pieces).stretches, whole.stretches)
