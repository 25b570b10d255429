import time

from fastrnn_kernels import notice


def test_a_long_compilation_is_announced_once_while_it_runs(monkeypatch, caplog):
    monkeypatch.setattr(notice, "_seconds", 0.0)
    with notice.compiling():
        pass
    assert not caplog.records
    monkeypatch.setattr(notice, "QUIET_SECONDS", notice._seconds + 0.01)
    for _ in range(2):
        with notice.compiling():
            deadline = time.monotonic() + 30
            while not caplog.records and time.monotonic() < deadline:
                time.sleep(0.02)
            time.sleep(0.02)
            assert [record.message.split(",")[0] for record in caplog.records] == ["fastrnn_kernels is compiling"]
