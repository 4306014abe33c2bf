"""Running jobs on a Dask cluster."""

import uuid
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError

from kvsim.simulation.job import Job, Run
from kvsim.spec import Deployment, LoadSpec
from kvsim.studies.saved import code_digest
from kvsim.trace.trace import Trace
from kvsim.util.errors import InputError, warn

try:
    import distributed
except ImportError:
    raise InputError("--scheduler needs Dask. Install it with: pip install 'dask[distributed]'") from None

_CONNECT_TIMEOUT_S = 10


class _Traces(distributed.WorkerPlugin):
    """Unlike scattered data, a plugin reaches workers that join late, and outlives those that die."""

    def __init__(self, traces: dict[str, Trace]) -> None:
        self.traces = traces


def _run(deployment: Deployment, spec: LoadSpec, fingerprint: str, plugin: str, code: str) -> Run:
    worker = distributed.get_worker()
    if code != code_digest():
        raise InputError(
            f"worker {worker.address} has another build of kvsim. Install the same one everywhere."
        )
    holder = worker.plugins[plugin]
    assert isinstance(holder, _Traces)
    return Job(deployment, spec, holder.traces[fingerprint]).run()


def run_on_cluster(
    jobs: Sequence[Job], address: str, advance: Callable[[float], None]
) -> Generator[tuple[Job, Run | BaseException], None, None]:
    if not jobs:
        return
    with _connect(address) as client:
        if not client.nthreads():
            warn(f"the scheduler at {address} has no workers yet, so the sweep waits for one.")
        plugin = f"kvsim-{uuid.uuid4().hex}"
        client.register_plugin(_Traces({job.trace.fingerprint: job.trace for job in jobs}), name=plugin)
        futures = {
            client.submit(
                _run,
                *(job.deployment, job.spec, job.trace.fingerprint, plugin, code_digest()),
                key=f"{plugin}-{index}",
                priority=-index,
            ): job
            for index, job in enumerate(jobs)
        }
        try:
            for future in distributed.as_completed(futures, loop=client.loop):
                advance(futures[future].effort)
                yield futures[future], future.exception() or future.result()
        except (CancelledError, OSError):
            raise InputError(
                f"--scheduler {address}: the connection was lost. With --out, the same command resumes the sweep."
            ) from None
        finally:
            if client.status == "running":
                client.cancel(list(futures))
                client.unregister_worker_plugin(plugin)


def _connect(address: str) -> distributed.Client:
    try:
        return distributed.Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"--scheduler {address}: cannot connect ({error}). Give the address that `dask scheduler` prints."
        ) from None
