from concurrent.futures import Future

from changebridge.utils import executors
from changebridge.utils.executors import create_progress_bar, map_ordered


def test_map_ordered_preserves_order_and_bounds_pending_futures():
    submitted = []

    def submit(item):
        submitted.append(item)
        future = Future()
        future.set_result(10 * item)
        return future

    actual = [(result, len(submitted)) for result in map_ordered(submit, range(5), "test", max_pending=2)]
    assert actual == [(0, 3), (10, 4), (20, 5), (30, 5), (40, 5)]


def test_progress_bar_logs_once_per_interval(monkeypatch):
    lines = []
    monkeypatch.setattr(executors.progress_logger, "debug", lines.append)
    with create_progress_bar("encoding", total=8, initial=2) as progress:
        progress.refresh()
        progress.refresh()
    (line,) = lines
    assert line.startswith("encoding:  25% 2/8")
