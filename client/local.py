"""Jobs on this machine, with no service to set up."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..engine.model_info import EngineOptions
from .client import Client
from .environment import read_settings
from .errors import OptionError
from .job import Job
from .options import RUN_ONLY, SERVICE_ONLY, ModelFlags, engine_options, refuse_misplaced, with_model
from .orders import Order, order_of
from .progress import Progress, progress_for, rows_done

if TYPE_CHECKING:
    from ..settings import Settings

# Of the model flags, only those about the machine apply to a job's other models too.
_MACHINE_FLAGS = ("device", "dtype", "memory_fraction", "eager", "ignore_weights", "trust_remote_code")


def run(data: object, *, progress: bool = True, **options: Any) -> Any:
    """Runs one job on this machine, and returns its results."""
    refuse_misplaced(options, SERVICE_ONLY, "is for a job on a service; use `Client.submit`")
    given = {name: options.pop(name) for name in options.keys() & RUN_ONLY & ModelFlags.model_fields.keys()}
    flags, shown = engine_options(given), progress_for(progress)
    with order_of(data, options) as order, running(order, flags, read_settings(), shown) as job:
        job.wait(progress=shown)
        if order.destination:
            job.write(order.destination)
        return order.source.like_input(job.to_arrow())


@contextmanager
def serve(*models: str | Path, **keywords: Any) -> Iterator[Client]:
    """Loads models for as long as the block lasts, and gives a `Client` of them."""
    from .embedded.folders import passing_folder
    from .embedded.stack import private_stack

    flags = engine_options(keywords)
    aliases = {name: model for name, model in keywords.items() if name not in ModelFlags.model_fields}
    named = {str(model): model for model in models} | aliases
    if not named:
        raise OptionError('Give `serve` a model, as in serve(chat="Qwen/Qwen3-0.6B").')
    for name, model in named.items():
        if not isinstance(model, str | Path):
            raise OptionError(f"`{name}` is no model flag, so it should name a model, and not be {model!r}.")
    settings = read_settings()
    with (
        passing_folder(settings.data_dir) as folder,
        private_stack(_private(settings, folder, flags), progress_for(True)) as (stack, client),
    ):
        stack.load({name: with_model(flags, str(model)) for name, model in named.items()})
        yield client


@contextmanager
def running(order: Order, flags: EngineOptions, settings: "Settings", progress: Progress) -> Iterator[Job]:
    """The order's job, begun or resumed on a stack of its own. Unless the block ends well, it can resume."""
    from .embedded.folders import STARTED, run_folder, run_name
    from .embedded.stack import private_stack

    models, request = _models(order.options.request, flags), order.options.request
    with run_folder(settings.data_dir, run_name(order, flags), order.options.own.restart) as folder:
        with private_stack(_private(settings, folder, flags), progress) as (stack, client):
            from ..store import shards

            shards.release_all(stack.database)  # whoever held them is dead, or we would not have the folder
            if not (job := _interrupted(client, order, folder / STARTED)) or not job.info.status.ended:
                stack.describe(models) if request.get("dry_run") else stack.load(models)
            if job := job or _interrupted(client, order, folder):
                done, total = rows_done(job.refresh().info), job.info.request_counts.total
                progress.note(f"Resuming: {done:,} of {total:,} rows are done.")
            job = job or client.start(order, progress)
            (folder / STARTED).touch()
            yield job
        (folder / STARTED).unlink()


def _interrupted(client: Client, order: Order, sign: Path) -> Job | None:
    """Asks only if there is the sign of one, since the API takes a while to start."""
    found = next(client.jobs(), None) if sign.exists() else None
    return found and Job(found._connection, found.info, order)


def _private(settings: "Settings", folder: Path, flags: EngineOptions) -> "Settings":
    private = {"data_dir": folder, "database_url": None, "broker_url": None, "retention_days": None}
    trust = {"trust_remote_code": True} if flags.trust_remote_code else {}
    quiet = {} if "log_level" in settings.model_fields_set else {"log_level": "WARNING"}
    return settings.model_copy(update=private | trust | quiet)


def _models(request: dict[str, Any], flags: EngineOptions) -> dict[str, EngineOptions]:
    model, kind = request["model"], request.get("kind")
    if kind != "best_of_n":
        return {model: replace(with_model(flags, model), kind=kind)}
    judge = request.get("params", {}).get("reward_model")
    if not isinstance(judge, str) or judge == model:
        raise OptionError("best_of_n needs a second model to score the answers: reward_model=MODEL.")
    machine = EngineOptions("", kind="reward", **{name: getattr(flags, name) for name in _MACHINE_FLAGS})
    return {model: replace(with_model(flags, model), kind="generation"), judge: with_model(machine, judge)}
