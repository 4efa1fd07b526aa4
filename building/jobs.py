"""How many compilers to run at once."""

import os
from pathlib import Path

import psutil

BYTES_A_JOB = 2 * 2**30
# A container sees the whole machine's free memory, but is killed at its own limit.
CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def job_count() -> int:
    """MAX_JOBS or else one for each core, and no more than fit in memory."""
    asked = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    if not asked.strip().isdigit() or int(asked) < 1:
        raise SystemExit(f"MAX_JOBS is {asked!r}, but must be a whole number from 1")
    limits = (path.read_text().strip() for path in CONTAINER_LIMITS if path.is_file())
    free = min([psutil.virtual_memory().available, *(int(x) for x in limits if x.isdigit())])
    return max(1, min(int(asked), free // BYTES_A_JOB))
