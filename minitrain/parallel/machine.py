"""Choose this rank's device and compute dtype, and set the process up to use them well."""

import ctypes
import os
import platform
import shutil
import socket
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from minitrain.config import Config
from minitrain.errors import ConfigError

# From this size on, compiling repays its minute within an ordinary run.
COMPILE_FROM_PARAMETERS = 20_000_000


def device_type(choice: str, local_ranks: int) -> str:
    gpus = torch.cuda.device_count()
    if choice == "cpu" or (choice == "auto" and not gpus):
        return "cpu"
    if local_ranks > gpus:
        raise ConfigError(
            f"{local_ranks} rank(s) on this host need a GPU each, but it has {gpus}. "
            "Start fewer (NGPU), or use --job.device cpu."
        )
    return "cuda"


def claim_device(config: Config) -> torch.device:
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device_type(config.job.device, local_ranks) == "cpu":
        _take_share_of_cores(local_ranks)
        _keep_freed_memory()
        return torch.device("cpu")
    if config.debug.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def usable_cores() -> int:
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    return min(filter(None, [allowed, psutil.cpu_count(logical=False)]), default=1)


def is_fast_at_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def compiled_components(config: Config, parameters: int) -> tuple[str, ...]:
    compiler = os.environ.get("CXX", "clang++" if platform.system() == "Darwin" else "g++")
    enable, possible = config.compile.enable, bool(shutil.which(compiler))
    if enable and not possible:
        raise ConfigError(
            f"compile.enable needs a C++ compiler, and {compiler} was not found. "
            "Install it, name another in CXX, or use --compile.no-enable."
        )
    if enable is None:
        enable = possible and parameters >= COMPILE_FROM_PARAMETERS
    return config.compile.components if enable else ()


def choose_gloo_interface(one_host: bool) -> None:
    """Left alone, gloo offers peers the address of the host's name, which is often a loopback."""
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    address = "127.0.0.1" if one_host else address_towards(os.environ["MASTER_ADDR"])[0]
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ["GLOO_SOCKET_IFNAME"] = interface


def address_towards(host: str) -> tuple[str, str]:
    """This host's address on the route to `host`, and that host's."""
    family, *_, target = socket.getaddrinfo(host, 1)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # sends nothing, but picks the route
        return probe.getsockname()[0], str(target[0])


def _take_share_of_cores(local_ranks: int) -> None:
    # torchrun sets one thread per rank when the user has set nothing.
    if local_ranks > 1 and os.environ.get("OMP_NUM_THREADS", "1") == "1":
        torch.set_num_threads(max(usable_cores() // local_ranks, 1))
    # Otherwise gloo's polling thread keeps preempting the thread whose lock it is waiting for.
    if local_ranks > 1 and hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _keep_freed_memory() -> None:
    """glibc returns large blocks to the system, and the next step faults every page in again."""
    if platform.libc_ver()[0] != "glibc":
        return
    fast_bin_size, trim_threshold, mmap_threshold, mmap_max = 1, -1, -3, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(fast_bin_size, 0)  # their crumbs keep large free blocks from merging
    # The largest blocks fragment a heap. In huge pages they are cheap to map anew each time.
    if _use_huge_pages():
        libc.mallopt(mmap_threshold, 30 * 2**20)
    else:
        libc.mallopt(mmap_max, 0)


def _use_huge_pages() -> bool:
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not setting.exists() or "[never]" in setting.read_text():
        return False
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # PyTorch reads that before its first tensor only. If it has, it aligns tensors to pages.
    return all(tensor.data_ptr() % 4096 == 0 for tensor in (torch.empty(1), torch.empty(1)))
