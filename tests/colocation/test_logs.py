import os
import sys

import pytest

from ray_fallback_provider.colocation import logs

CAP = 1 << 20


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "session_2026" / "logs"
    folder.mkdir(parents=True)
    (tmp_path / "session_latest").symlink_to(folder.parent)
    return folder


def enforce(folder, in_use=()):
    logs.enforce(folder.parents[1], CAP, lambda: {str(path) for path in in_use})
    return sum(max(path.stat().st_size, logs.BLOCK) for path in folder.iterdir() if not path.is_symlink())


def test_logs_with_room_to_spare_are_left_alone(folder):
    (folder / "raylet.out").write_bytes(b"x" * (CAP // 2))
    assert enforce(folder) == CAP // 2


def test_a_flood_is_cut_and_keeps_its_last_lines_while_quiet_logs_keep_all(folder):
    (folder / "monitor.log").write_text("why the node was launched\n")
    with open(folder / "job-driver-1.log", "a", buffering=1) as driver:
        driver.write("".join(f"line {number}\n" for number in range(200_000)))
        assert enforce(folder) < CAP // 4
        driver.write("and on it goes\n")
    assert (folder / "job-driver-1.log").read_bytes() == logs.NOTICE + b"and on it goes\n"
    kept = (folder / "job-driver-1.log.trimmed").read_text()
    assert kept.startswith("line ") and kept.endswith("line 199999\n")
    assert (folder / "monitor.log").read_text() == "why the node was launched\n"


def test_a_crash_loop_loses_its_oldest_files_but_none_in_use(folder):
    names = ["gcs_server.out", *(f"worker-{number}.err" for number in range(400))]
    for age, name in enumerate(names):
        (folder / name).write_text("crashed\n" if age % 2 else "")
        os.utime(folder / name, (age, age))
    assert enforce(folder, in_use=[folder / "worker-0.err"]) <= CAP // 4
    left = set(os.listdir(folder))
    assert {"gcs_server.out", "worker-0.err", "worker-399.err"} <= left
    assert "worker-1.err" not in left


def test_many_files_in_use_are_cut_when_nothing_can_be_removed(folder):
    paths = [folder / f"worker-{number}.out" for number in range(30)]
    for path in paths:
        path.write_text("busy\n" * 10_000)
    assert enforce(folder, in_use=paths) <= CAP // 2
    assert all(path.exists() for path in paths)


def test_what_a_link_points_to_is_never_touched(folder, tmp_path):
    (tmp_path / "results").mkdir()
    (tmp_path / "results" / "model").write_bytes(b"x" * 2 * CAP)
    (folder / "tpu_logs").symlink_to(tmp_path / "results")
    (folder / "model").symlink_to(tmp_path / "results" / "model")
    (folder / "raylet.out").write_bytes(b"x" * CAP)
    assert enforce(folder) < CAP // 4
    assert (tmp_path / "results" / "model").stat().st_size == 2 * CAP


@pytest.mark.slow
def test_the_keeper_holds_a_writer_under_the_cap(open_node):
    cap = 16 << 20
    node = open_node(max_log_bytes=cap)
    log = node.temp / "ray" / "session_2026" / "logs" / "job-driver-1.log"
    log.parent.mkdir(parents=True)
    writer = f"""
import os, time
with open({str(log)!r}, "ab", 0) as log:
    sizes = []
    for _ in range(600):
        log.write(b"x" * 65535 + b"\\n")
        time.sleep(0.005)
        sizes.append(os.stat(log.name).st_size)
print(max(sizes))"""
    result = node.run(f'{sys.executable} -c "$W"', env={**os.environ, "W": writer}, capture_output=True)
    assert cap // 4 < int(result.stdout) <= cap
