import logging
import os
import tempfile

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# Beside other work, OpenMP threads spin for each other.
torch.set_num_threads(1)

pytest.register_assert_rewrite("tests.harness")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tier")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


def pytest_configure(config):
    # Nothing of the user's own cache or settings may reach a test, nor the other way round.
    cache = tempfile.TemporaryDirectory(prefix="minitrain-tests-")
    config.add_cleanup(cache.cleanup)
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    os.environ["XDG_CACHE_HOME"] = cache.name
    for variable in ("CONFIG_FILE", "NGPU", "NNODES", "LOG_RANK"):
        os.environ.pop(variable, None)


def pytest_runtest_setup(item):
    logging.getLogger("minitrain").setLevel(logging.NOTSET)  # an earlier test's trainer has set it
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
