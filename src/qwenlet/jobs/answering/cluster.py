"""Answers rows on Ray Data, with an engine in each worker. The journal stays with the driver."""

import itertools
import logging
import os
import pickle
import secrets
import site
import tempfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qwenlet.core.errors import Error, RequestError, require_extra
from qwenlet.core.system import default_threads
from qwenlet.jobs.answering.local import LocalAnswerer
from qwenlet.jobs.tasks import Answer, Answerer, Task, Wrapper, answer_all
from qwenlet.media.sources import MediaAccess
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.settings import Settings

BLOCK_ROWS = 64  # what a worker takes at once, and what is done again if it dies


@dataclass(frozen=True)
class Cluster:
    """Where on Ray a job runs."""

    address: str = "local"  # which starts a cluster on loopback
    num_workers: int | None = None  # by default one for each node


class Worker:
    """Answers blocks of pickled tasks in one of Ray's processes."""

    def __init__(self, settings: Settings, access: MediaAccess, wrap: Wrapper) -> None:
        self._local: Answerer | Error
        try:
            self._local = wrap(
                LocalAnswerer(LoadedModel(settings, access), Path(settings.model).name, settings.max_streams)
            )
        except Error as error:  # raised here, it would make Ray restart the worker for ever
            self._local = Error(f"A Ray worker failed: {error}")

    def __call__(self, batch: Any) -> dict[str, list[bytes]]:
        local = self._local
        if isinstance(local, Error):
            return {"block": [pickle.dumps(local)]}
        tasks = [task for block in batch["block"].to_pylist() for task in pickle.loads(block)]
        answered = list(answer_all(local, tasks))
        return {"block": [pickle.dumps(answered)]}


def answer_on_ray(
    tasks: Iterator[Task], settings: Settings, access: MediaAccess, cluster: Cluster, wrap: Wrapper
) -> Generator[tuple[Task, Answer], None, None]:
    """Yields each task with its answer, in any order."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if cluster.address == "local":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps Ray on loopback
    require_extra("ray", "--ray", "ray")
    import ray.data

    num_cpus = max(default_threads(), (cluster.num_workers or 1) * (settings.threads or 1))
    with tempfile.TemporaryDirectory() as scratch:
        try:
            _start(ray, cluster.address, num_cpus, scratch)
            yield from _answered(ray, tasks, _with_whole_paths(settings), access, cluster, wrap)
        except ray.exceptions.RayError as error:
            reason = str(error).strip().splitlines()[-1]
            raise Error(f"Ray failed: {reason:.300}. Check that every node has qwenlet, and run it again.") from error
        finally:
            ray.shutdown()


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _start(ray: Any, address: str, cpus: int, scratch: str) -> None:
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address != "local":
        try:
            ray.init(address, **quiet)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise RequestError(f"Cannot join Ray at {address}: {error!s:.200} Check --ray.") from error
        return
    # Even with reporting off, Ray asks the clouds' metadata services where it runs, unless it finds this file.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or else Ray keeps one in that home
    home = {name: os.environ[name] for name in ("HOME", "USERPROFILE") if name in os.environ}
    with _environment(HOME=scratch, USERPROFILE=scratch, PYTHONUSERBASE=site.getuserbase()):
        ray.init("local", num_cpus=cpus, include_dashboard=False, runtime_env={"env_vars": home}, **quiet)


def _with_whole_paths(settings: Settings) -> Settings:
    """A worker may run in another folder."""
    paths: dict[str, object] = {}
    if Path(settings.model).exists():
        paths["model"] = str(Path(settings.model).resolve())
    if settings.adapter:
        paths["adapter"] = settings.adapter.resolve()
    if settings.mmproj:
        paths["mmproj"] = settings.mmproj.resolve()
    return settings.model_copy(update=paths)


def _workers_and_threads(ray: Any, cluster: Cluster, threads: int | None) -> tuple[int, int]:
    """Returns how many engines fit the cluster, and the threads of each."""
    node_cpus = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    node_cpus = [cpus for cpus in node_cpus if cpus]
    if not node_cpus:
        raise RequestError(f"The Ray cluster at {cluster.address} has no node with CPUs. Start one.")
    num_workers = cluster.num_workers or len(node_cpus)
    threads = min(threads or max(1, sum(node_cpus) // num_workers), max(node_cpus))
    return min(num_workers, sum(cpus // threads for cpus in node_cpus)), threads


def _answered(
    ray: Any, tasks: Iterator[Task], settings: Settings, access: MediaAccess, cluster: Cluster, wrap: Wrapper
) -> Iterator[tuple[Task, Answer]]:
    import pyarrow

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    num_workers, threads = _workers_and_threads(ray, cluster, settings.threads)
    blocks = []  # in Ray's object store, which spills to disk
    while block := list(itertools.islice(tasks, BLOCK_ROWS)):
        blocks.append(ray.put(pyarrow.table({"block": [pickle.dumps(block)]})))
    answered = ray.data.from_arrow_refs(blocks).map_batches(
        Worker,
        fn_constructor_args=(settings.model_copy(update={"threads": threads}), access, wrap),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=num_workers, max_tasks_in_flight_per_actor=1),
        num_cpus=threads,
    )
    for batch in answered.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for result in map(pickle.loads, batch["block"].to_pylist()):
            if isinstance(result, Error):
                raise result
            yield from result
