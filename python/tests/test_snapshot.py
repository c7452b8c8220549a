"""PyTorch's memory snapshots as traces."""

import itertools
import os
import pickle
import subprocess
import sys
import tempfile

import pytest
from processes import MIB
from scenarios import compare
from tensors import empty, torch

from holdfast.snapshot import load, trace_of


def event(action, address, size):
    return {"action": action, "addr": address, "size": size}


def block(state, size):
    return {"state": state, "size": 512, "requested_size": size}


SNAPSHOT = {
    "segments": [
        {"device": 0, "address": 0, "blocks": [block("active_allocated", 9)]},
        {
            "device": 1,
            "address": 1024,
            "blocks": [
                block("active_allocated", 30),
                block("inactive", 0),
                block("active_allocated", 20),
            ],
        },
    ],
    "device_traces": [
        [],
        [
            event("segment_alloc", 1024, 2 * MIB),
            event("free_requested", 1024, 10),
            event("alloc", 1536, 40),
            event("free_completed", 1024, 10),
            event("alloc", 1024, 30),
            event("free_completed", 1536, 40),
            {"action": "oom", "size": 1 << 40},
        ],
    ],
}
TRACE = "op,id,bytes alloc,0,10 alloc,1,20 alloc,2,40 free,0,10 alloc,3,30 free,2,40"


def convert(folder, content, *options):
    (folder / "in.pickle").write_bytes(content)
    command = [sys.executable, "-m", "holdfast.snapshot", "in.pickle", "-o", "out.csv", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def test_blocks_that_are_older_than_the_history_come_first(tmp_path):
    assert convert(tmp_path, pickle.dumps(SNAPSHOT)).returncode == 0
    assert (tmp_path / "out.csv").read_text().split() == TRACE.split()


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (pickle.dumps({**SNAPSHOT, "note": MakesAFolder()}), [], "class or function 'posix.mkdir'"),
        (pickle.dumps(SNAPSHOT)[:-9], [], "cannot load in.pickle"),
        (b"", [], "cannot load in.pickle"),
        (pickle.dumps([1]), [], "cannot convert"),
        (pickle.dumps({"segments": []}), [], "no 'device_traces'"),
        (pickle.dumps(SNAPSHOT), ["--device", "0"], "_record_memory_history"),
        (pickle.dumps(SNAPSHOT), ["--device", "-1"], "no history for device -1"),
        (pickle.dumps(SNAPSHOT), ["-o", "in.pickle"], "would replace"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_and_changes_nothing(tmp_path, content, options, words):
    done = convert(tmp_path, content, *options)
    assert done.returncode != 0
    assert words in done.stderr
    assert "Traceback" not in done.stderr
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {"in.pickle": content}


def a_dumped_snapshot_gives_the_programs_peak():
    older, freed = empty(3 * MIB), empty(5 * MIB)
    torch.cuda.memory._record_memory_history()
    newer = [empty(size * MIB) for size in (1, 8, 20)]
    del freed, newer[1]
    empty(2 * MIB)
    with tempfile.NamedTemporaryFile() as file:
        torch.cuda.memory._dump_snapshot(file.name)
        rows = [line.split(",") for line in trace_of(load(file.name))[1:]]
    changes = [int(size) * (1 if op == "alloc" else -1) for op, _, size in rows]
    live = list(itertools.accumulate(changes))
    assert (max(live), live[-1]) == (37 * MIB, older.nbytes + 21 * MIB)
    return live[1:]


@pytest.mark.needs("torch")
def test_a_real_snapshot():
    compare(a_dumped_snapshot_gives_the_programs_peak)
