import os
import re
import subprocess
import sys

import pytest

from minitrain.runtime.openmp import SPINS
from tests.harness import ROOT

SLOW = pytest.mark.slow
# Both end soon after they have imported torch.
VERIFY = ["minitrain", "verify", "--help"]
TRAIN = ["minitrain.train", "--training.dataset=absent.txt"]


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch uses GNU OpenMP only on Linux")
@pytest.mark.parametrize(
    "command, chosen, spins",
    [
        (VERIFY, {}, SPINS),
        pytest.param(VERIFY, {"OMP_WAIT_POLICY": "PASSIVE"}, 0, marks=SLOW),
        (TRAIN, {}, SPINS),
        pytest.param(TRAIN, {"GOMP_SPINCOUNT": "7"}, 7, marks=SLOW),
    ],
)
@pytest.mark.slow
def test_openmp_spins_briefly_unless_the_user_has_chosen(command, chosen, spins, tmp_path):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment |= chosen | {"OMP_DISPLAY_ENV": "VERBOSE", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", *command]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", done.stderr)) == {str(spins)}
