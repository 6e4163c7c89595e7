"""Run torchrun in this process, pass signals on to its ranks, and show each error once."""

import logging
import math
import os
import signal
import sys
import tempfile
from contextlib import nullcontext, suppress
from ipaddress import ip_address
from pathlib import Path

import psutil
from torch.distributed import DistError
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError

from minitrain.config.schema import CommConfig
from minitrain.errors import ERROR_FOLDER, HOST_FOLDER, SEE_PLAN, ConfigError
from minitrain.runtime.elastic import MAX_RESTARTS, watching_errors
from minitrain.runtime.host import usable_cores
from minitrain.runtime.limits import MOST_RANKS
from minitrain.runtime.rendezvous import MOST_PORT, address_towards, whole_number
from minitrain.runtime.signals import on_stop_signal

MOST_RANKS_PER_HOST = 512


def count_from(variable: str, default: int) -> int:
    return whole_number(variable, os.environ.get(variable) or str(default), 1, MOST_RANKS)


def elastic_hosts() -> range | None:
    """The numbers of hosts that NNODES allows, if it is MIN:MAX."""
    least, colon, most = os.environ.get("NNODES", "").partition(":")
    if not colon:
        return None
    fewest = whole_number("NNODES's MIN", least, 1, MOST_RANKS)
    return range(fewest, whole_number("NNODES's MAX", most, fewest, MOST_RANKS) + 1)


def check_ranks_per_host(ranks: int) -> None:
    if ranks > MOST_RANKS_PER_HOST:
        raise ConfigError(
            f"That makes {ranks} ranks on this host, and the limit is {MOST_RANKS_PER_HOST}. "
            "Lower NGPU or the parallelism degrees, or set NNODES."
        )


def launch(
    module: str,
    arguments: list[str],
    ranks: int,
    hosts: int | range = 1,
    endpoint: str = "",
    timeout: float = CommConfig.init_timeout_seconds,
    save_timeout: float = CommConfig.save_timeout_seconds,
) -> str | None:
    """Run `python -m module` on `ranks` local ranks. Returns what went wrong, if anything did.

    With a range of `hosts`, the ranks are restarted whenever a host leaves or joins.
    """
    check_ranks_per_host(ranks)
    if hosts == 1:
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    else:
        nodes = f"{hosts[0]}:{hosts[-1]}" if isinstance(hosts, range) else str(hosts)
        meeting = _meeting_of_hosts(nodes, endpoint, math.ceil(timeout))
    # torchrun would kill its ranks 30 s after a signal, perhaps in mid-save. So we take those.
    options = [f"--nproc-per-node={ranks}", "--signals-to-handle=SIGQUIT", *meeting]
    if is_elastic := isinstance(hosts, range):
        options += _elastic_options(save_timeout)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(usable_cores() // ranks, 1)))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)

    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as host_folder,
        on_stop_signal(_Relay()),
    ):
        os.environ[ERROR_FOLDER], os.environ[HOST_FOLDER] = folder, host_folder
        try:
            with watching_errors(Path(folder)) if is_elastic else nullcontext():
                torchrun.run(torchrun.parse_args([*options, "-m", module, *arguments]))
        except ChildFailedError as error:
            gave_up = "\nThe restarts are used up. To allow more, raise MAX_RESTARTS."
            is_tired = is_elastic and not _messages(Path(folder))
            return _report(Path(folder), error) + gave_up * is_tired
        except SignalException as error:
            if not (is_elastic and error.sigval == signal.SIGTERM):
                sys.exit(128 + error.sigval)
            return "\n".join(_messages(Path(folder))) or None
        except AttributeError as error:  # torchrun's, on a spare host once the job has ended
            if not (is_elastic and error.name == "is_failed"):
                raise
        except (RendezvousError, DistError) as error:
            lost = (
                f"CommError: Lost the other hosts, or never met them at {endpoint} within "
                f"comm.init_timeout_seconds = {timeout:g}: {error}"
            )
            return "\n".join([*_messages(Path(folder)), lost])
        finally:
            del os.environ[ERROR_FOLDER], os.environ[HOST_FOLDER]
    return None


def _elastic_options(save_timeout: float) -> list[str]:
    # With the store that the agents share by default, they tell a host that joins no address,
    # and keep that of a first host that has left.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    # --shutdown-timeout, in a form that a torchrun without it passes over.
    os.environ.setdefault("PET_SHUTDOWN_TIMEOUT", str(math.ceil(save_timeout)))
    restarts = os.environ.get("MAX_RESTARTS") or str(MAX_RESTARTS)
    # On SIGTERM the agent waits for its ranks, and leaves the rendezvous open for the other hosts.
    return [
        f"--max-restarts={whole_number('MAX_RESTARTS', restarts, 1, 10**9)}",
        "--signals-to-handle=SIGQUIT,SIGTERM",
    ]


def _meeting_of_hosts(hosts: str, endpoint: str, seconds: int) -> list[str]:
    host, _, port = endpoint.rpartition(":")
    if not host or not port.isdecimal():
        raise ConfigError(f"NNODES={hosts} needs RDZV_ENDPOINT=HOST:PORT, naming one of the hosts.")
    whole_number("RDZV_ENDPOINT's PORT", port, 1, MOST_PORT)
    try:
        own, theirs = address_towards(host.strip("[]"))
    except (OSError, UnicodeError) as error:  # the latter for a name that DNS cannot spell
        raise ConfigError(f"RDZV_ENDPOINT={endpoint} cannot be reached: {error}") from None
    options = [f"--nnodes={hosts}", "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}"]
    # Left alone, torchrun waits a minute for the endpoint's host, and ten for the others.
    settings = f"--rdzv-conf=read_timeout={seconds},join_timeout={seconds}"
    settings += f",{more}" if (more := os.environ.get("RDZV_CONF")) else ""
    if ip_address(own).is_loopback:
        return [*options, settings]
    # By address: torchrun goes by the host's name, which other hosts often cannot resolve.
    return [*options, f"--local-addr={own}", f"{settings},is_host={own == theirs}"]


class _Relay:
    """Hands a signal to the ranks. The second Ctrl-C does not wait for them to save."""

    def __init__(self) -> None:
        self.interrupted = False

    def __call__(self, number: int) -> None:
        ranks = psutil.Process().children()
        if not ranks:  # on any other exception, the agent would close the rendezvous for all hosts
            raise SignalException("No rank is running.", signal.Signals(number))
        impatient = number == signal.SIGINT and self.interrupted
        self.interrupted |= number == signal.SIGINT
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.send_signal(signal.SIGKILL if impatient else number)


def _messages(folder: Path) -> list[str]:
    texts = (path.read_text(encoding="utf-8").strip() for path in sorted(folder.iterdir()))
    messages = list(filter(None, texts))
    # A rank that only lost its peer has nothing to add to that peer's own message.
    causes = [message for message in messages if not message.startswith("CommError")]
    return list(dict.fromkeys(causes or messages))


def _report(folder: Path, error: ChildFailedError) -> str:
    messages = _messages(folder)
    if messages and not messages[0].startswith("CommError"):
        return "\n".join(messages)
    # Half a minute after the first failure, torchrun itself kills the ranks that are left.
    rank, first = error.get_first_failure()
    endings = {
        r: f.exitcode for r, f in error.failures.items() if f.timestamp < first.timestamp + 20
    }
    rank = next((r for r, code in endings.items() if code < 0 and code != -signal.SIGTERM), rank)
    if endings[rank] < 0:
        messages.append(f"Rank {rank} was ended by {signal.Signals(-endings[rank]).name}.")
    if endings[rank] == -signal.SIGKILL:
        messages.append(f"The system does that when memory runs out. {SEE_PLAN}")
    return "\n".join(messages) or f"Rank {rank} failed; its error is above."
