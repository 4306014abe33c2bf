"""Running jobs on a Dask cluster."""

import threading
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Self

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
            f"worker {worker.address} has another build of kvsim. Install the same one everywhere.",
            code="cluster",
        )
    holder = worker.plugins[plugin]
    assert isinstance(holder, _Traces)
    return Job(deployment, spec, holder.traces[fingerprint]).run()


class Cluster:
    """A connection to a scheduler, whose workers get each trace once. Any thread may use it."""

    def __init__(self, address: str) -> None:
        self._address, self.client = address, _connect(address)
        self._plugins: dict[str, str] = {}  # the name of the one that holds each trace, by its fingerprint
        self._futures: list[distributed.Future] = []
        self._lock = threading.Lock()
        if not self.client.nthreads():
            warn(f"the scheduler at {address} has no workers yet, so the runs wait for one.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        with self.client:
            if self.client.status == "running":
                self.client.cancel(self._futures)
                for plugin in set(self._plugins.values()):
                    self.client.unregister_worker_plugin(plugin)

    def submit(self, jobs: Sequence[Job]) -> list[distributed.Future]:
        """Earlier jobs run first."""
        with self._lock:
            traces = {
                job.trace.fingerprint: job.trace for job in jobs if job.trace.fingerprint not in self._plugins
            }
            if traces:
                plugin = f"kvsim-{uuid.uuid4().hex}"
                self.client.register_plugin(_Traces(traces), name=plugin)
                self._plugins |= dict.fromkeys(traces, plugin)
            for job in jobs:
                plugin, index = self._plugins[job.trace.fingerprint], len(self._futures)
                arguments = job.deployment, job.spec, job.trace.fingerprint, plugin, code_digest()
                self._futures.append(
                    self.client.submit(_run, *arguments, key=f"{plugin}-{index}", priority=-index)
                )
            return self._futures[-len(jobs) :]

    def run(self, job: Job) -> Run:
        with self.connected():
            run: Run = self.submit([job])[0].result()
        return run

    @contextmanager
    def connected(self) -> Iterator[None]:
        try:
            yield
        except (CancelledError, OSError):
            raise InputError(
                f"--scheduler {self._address}: the connection was lost. With --out, the same command resumes.",
                code="cluster",
            ) from None


def run_on_cluster(
    jobs: Sequence[Job], address: str, advance: Callable[[float], None]
) -> Generator[tuple[Job, Run | BaseException], None, None]:
    if not jobs:
        return
    with Cluster(address) as cluster, cluster.connected():
        futures = dict(zip(cluster.submit(jobs), jobs, strict=True))
        for future in distributed.as_completed(futures, loop=cluster.client.loop):
            advance(futures[future].effort)
            yield futures[future], future.exception() or future.result()


def _connect(address: str) -> distributed.Client:
    try:
        return distributed.Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"--scheduler {address}: cannot connect ({error}). Give the address that `dask scheduler` prints."
        ) from None
