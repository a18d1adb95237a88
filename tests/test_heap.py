import subprocess
import sys

import pytest

from aurora_jax import heap

WORKSPACE = 4 * heap.SLACK_BYTES

PROGRAM = f"""
import resource, time
import numpy as np
from aurora_jax import heap

def call():
    "Fills a workspace, and gives the pages that this faulted in and something allocated meanwhile."
    before = resource.getrusage(0).ru_minflt
    workspace, result = np.empty({WORKSPACE}, np.uint8), np.empty(2**25, np.uint8)
    for part in np.split(workspace, 16):
        part[:] = 1
        time.sleep(0.03)
    return resource.getrusage(0).ru_minflt - before, result

heap.reuse_workspace()
start = heap.resident_bytes()
first, above = call()
in_the_hole = np.empty(2**26, np.uint8)
call()
again = min(call()[0] for _ in range(3))
print(first, again, heap.resident_bytes() - start)
"""


@pytest.mark.skipif(not heap.GLIBC, reason="other allocators are left as they are")
def test_a_workspace_is_kept_but_not_the_hole_that_it_leaves_when_it_moves():
    first, again, resident = map(int, subprocess.check_output([sys.executable, "-c", PROGRAM]).split())
    assert again < first / 10
    assert 0.9 * WORKSPACE < resident < 1.5 * WORKSPACE
