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
from pathlib import Path
from typing import Any

from qwenlet.answering.local import Local
from qwenlet.answering.tasks import Answer
from qwenlet.batch.work import Work
from qwenlet.core.errors import Error, RequestError, require_extra
from qwenlet.core.json import Json
from qwenlet.core.parallel import in_parallel
from qwenlet.core.system import default_threads
from qwenlet.media.sources import MediaAccess

BLOCK_ROWS = 64  # what a worker takes at once, and what is done again if it dies


class Worker:
    def __init__(self, settings: Json, access: MediaAccess | None) -> None:
        self._local: Local | Error
        try:
            self._local = Local(settings, access)
        except Error as error:  # raised here, it would make Ray restart the worker for ever
            self._local = Error(f"A Ray worker failed: {error}")

    def __call__(self, batch: Any) -> Json:
        if isinstance(local := self._local, Error):
            return {"block": [pickle.dumps(local)]}
        works = [work for block in batch["block"].to_pylist() for work in pickle.loads(block)]
        return {"block": [pickle.dumps(list(in_parallel(lambda work: local.answer(work.task), works, local.width)))]}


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


def answer_on_ray(
    works: Iterator[Work], settings: Json, access: MediaAccess | None, address: str, num_workers: int | None
) -> Generator[tuple[Work, Answer], None, None]:
    """`address` is Ray's, or `local` for a new cluster on loopback. By default each node gets one worker."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps Ray on loopback
    require_extra("ray", "--ray", "ray")
    import pyarrow
    import ray.data

    paths = {name: settings.get(name) for name in ("model", "adapter", "mmproj")}
    settings = settings | {name: str(Path(p).resolve()) for name, p in paths.items() if p and Path(p).exists()}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            _start(ray, address, max(default_threads(), (num_workers or 1) * settings.get("threads", 1)), scratch)
            logging.getLogger("ray.data").setLevel(logging.CRITICAL)
            context = ray.data.DataContext.get_current()
            context.enable_progress_bars = context.print_on_execution_start = False
            nodes = [cpus for node in ray.nodes() if node["Alive"] and (cpus := int(node["Resources"].get("CPU", 0)))]
            if not nodes:
                raise RequestError(f"The Ray cluster at {address} has no node with CPUs. Start one.")
            num_workers = num_workers or len(nodes)
            threads = min(settings.get("threads") or max(1, sum(nodes) // num_workers), max(nodes))
            num_workers = min(num_workers, sum(cpus // threads for cpus in nodes))
            blocks = []  # in Ray's object store, which spills to disk
            while block := list(itertools.islice(works, BLOCK_ROWS)):
                blocks.append(ray.put(pyarrow.table({"block": [pickle.dumps(block)]})))
            answered = ray.data.from_arrow_refs(blocks).map_batches(
                Worker,
                fn_constructor_args=(settings | {"threads": threads}, access),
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
        except ray.exceptions.RayError as error:
            reason = str(error).strip().splitlines()[-1]
            raise Error(f"Ray failed: {reason:.300}. Check that every node has qwenlet, and run it again.") from error
        finally:
            ray.shutdown()
