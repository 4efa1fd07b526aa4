"""Starting ranks, and collecting what each scenario came to.

Starting is the cost, so ranks run many scenarios. Those that die or hang are started again on the
rest. The ranks meet through files and this machine's loopback interface.
"""

import itertools
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from .scenarios import SCENARIOS

TESTS = Path(__file__).parents[1]
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
PASSED, SKIPPED = "passed", "skipped: "
GONE = "gone"  # a file, made by a rank that gives up waiting for the others
_MOST_STARTS = 4
_LONGEST_START = 600  # seconds; a rank ends itself if one scenario is slow
_LOG_TAIL = 6000


def outcome_file(folder, name, rank):
    return Path(folder, f"{name}.{rank}.outcome")


def outcomes(name, setting, selected, root):
    """Each rank's. The first of pytest's processes to ask runs all that is `selected`."""
    folder = root / f"ranks-{setting}"
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "started").exists():
            (folder / "started").touch()
            _run_all(setting, selected, folder)
    files = [outcome_file(folder, name, rank) for rank in range(setting.ranks)]
    return [file.read_text() if file.exists() else "it was not reached" for file in files]


def _run_all(setting, selected, folder):
    launches = {}
    for name in sorted(selected, key=list(SCENARIOS).index):  # ranks never run out of order
        launch = SCENARIOS[name].launch if setting.device == "cuda" else "all"
        launches.setdefault(launch, []).append(name)
    with ThreadPoolExecutor(len(launches)) as pool:
        list(pool.map(lambda item: _run(setting, *item, folder), launches.items()))


def _run(setting, launch, names, folder):
    def is_open(name):
        return not all(outcome_file(folder, name, r).exists() for r in range(setting.ranks))

    for start in range(_MOST_STARTS):
        if not (names := [*filter(is_open, names)]):
            return
        own = folder / f"{launch}-{start}"
        own.mkdir()
        codes = _start_and_wait(setting, names, folder, own)
        for name in itertools.islice(filter(is_open, names), 1):
            if (own / GONE).exists() and not any(folder.glob(f"{name}.*.outcome")):
                break  # they left after the one before it, which has failed
            for rank, code in enumerate(codes):
                if not (file := outcome_file(folder, name, rank)).exists():
                    log = (own / f"{rank}.log").read_text(errors="replace")[-_LOG_TAIL:]
                    file.write_text(f"it ended with status {code}, after:\n{log}")


def _start_and_wait(setting, names, folder, own):
    processes = []
    try:
        for rank in range(setting.ranks):
            # As on machines with one GPU each, since they share one.
            place = {"RANK": rank, "WORLD_SIZE": setting.ranks, "LOCAL_RANK": 0}
            place |= {"LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
            place |= {"CUDA_VISIBLE_DEVICES": ""} if setting.device == "cpu" else {}
            environment = os.environ | ENVIRONMENT | {k: str(v) for k, v in place.items()}
            command = [sys.executable, TESTS / "distributed_rank.py", *setting[:2], folder, own]
            with (own / f"{rank}.log").open("w") as log:
                streams = {"stdout": log, "stderr": subprocess.STDOUT}
                processes.append(subprocess.Popen([*command, *names], env=environment, **streams))
        deadline = time.monotonic() + _LONGEST_START
        while time.monotonic() < deadline and None in (codes := [p.poll() for p in processes]):
            if any(codes):  # the others get a moment to say what they saw
                deadline = min(deadline, time.monotonic() + 2)
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
    return [process.wait() for process in processes]
