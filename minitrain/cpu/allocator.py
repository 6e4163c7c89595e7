"""Make a CPU rank reuse the memory that it has freed.

Left alone, glibc returns large blocks to the system, and the next step faults every page in again.
Told to keep them, it lets small objects settle between them, and cannot fit an aligned tensor into
the hole that an equal one left. So a run that has a C++ compiler gives tensors a pool of their own.
"""

import ctypes
import functools
import logging
import platform
import subprocess
import tempfile
from pathlib import Path

import psutil
import torch

logger = logging.getLogger(__name__)

_ON_GLIBC = platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> None:
    if not _ON_GLIBC:
        return
    fast_bin_size, trim_threshold, mmap_max = 1, -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(fast_bin_size, 0)  # their crumbs keep large free blocks from merging


@functools.cache
def pool_tensors(compiler: str) -> bool:
    """Build allocator.cpp and use it for the rest of this process. Returns whether that worked."""
    if not _ON_GLIBC:
        return False
    source, home = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "allocator.so")
        options = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib"]
        try:
            command = [compiler, *options, str(source), "-lc10", "-o", str(library)]
            subprocess.run(command, check=True, capture_output=True)
            use_pool = ctypes.CDLL(str(library)).use_pool
        except (OSError, subprocess.CalledProcessError) as error:
            logger.warning("The tensor pool could not be built, so more memory is used: %s", error)
            return False
    use_pool.restype = ctypes.c_bool
    return use_pool(ctypes.c_size_t(psutil.virtual_memory().total))
