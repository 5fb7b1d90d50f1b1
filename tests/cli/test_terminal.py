import pytest

from tcgan.cli import terminal


@pytest.mark.parametrize("found_in_the_cache", [0, 500, 5000])
def test_the_time_left_is_not_flattered_by_a_quick_start(monkeypatch, found_in_the_cache):
    pace = terminal._Pace(found_in_the_cache + 660)
    reports = [(0, 0), (1, found_in_the_cache + 1), *((second, found_in_the_cache + second) for second in range(2, 61))]
    for second, done in reports:
        monkeypatch.setattr(terminal.time, "monotonic", lambda second=second: second)
        described = pace.describe(done, "")
    assert described.endswith("  10.0 min left")
