"""Jobs on this machine, with no service to set up."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from ..engine.model_info import EngineOptions
from ..protocol.exports import OutputOptions
from ..protocol.states import Status
from .annotations import Items, Model, Paths, Table
from .client import Client
from .environment import read_settings
from .errors import OptionError, StorageError
from .job import Job
from .options import RUN_ONLY, SERVICE_ONLY, ModelFlags, engine_options, refuse_misplaced, with_model
from .orders import Order, order_of
from .progress import Progress, progress_for, rows_done

if TYPE_CHECKING:
    from ..settings import Settings


@overload
def run(
    data: Paths | None = None, *, model: Model | None = None, progress: bool = True, **options: Any
) -> Any: ...
@overload
def run(
    data: Items, *, model: Model | None = None, progress: bool = True, **options: Any
) -> list[dict[str, Any]]: ...
@overload
def run(data: Table, *, model: Model | None = None, progress: bool = True, **options: Any) -> Table: ...
def run(data: object = None, *, model: Model | None = None, progress: bool = True, **options: Any) -> Any:
    """Runs one job on this machine, and returns the rows with their results beside them.

    `data` is a pandas or polars frame, an Arrow table, a `datasets.Dataset`, or a list of dicts or texts, and
    the result is the same kind of thing: one row for each row, in its order and with its index. For paths it
    is an Arrow table, or the path of `output` if there is one.

    `model` is a hub name or a folder, and `stages` in its place runs several in turn. The other keywords are
    the job's options (`template`, `system`), the model's flags (`dtype`, `device`) and the request's fields
    (`max_tokens`, `temperature`).

    Failed rows have `error` set, and give one `FailedRowsWarning`. After an interruption or a crash, the same
    call resumes the job. No process outlives the call.
    """
    refuse_misplaced(options, SERVICE_ONLY, "is for a job on a service; use `Client.submit`")
    given = {name: options.pop(name) for name in options.keys() & RUN_ONLY & ModelFlags.model_fields.keys()}
    with (
        order_of(data, options | {"model": model}) as order,
        running(order, engine_options(given), read_settings(), progress_for(progress)) as job,
    ):
        return job.outcome()


@contextmanager
def serve(*models: Model, on_demand: bool = False, **keywords: Any) -> Iterator[Client]:
    """Loads models for as long as the block lasts, and gives a `Client` of them.

    A keyword that names a model flag, such as `dtype`, applies to every model. Any other is the name that a
    model is served under. The service is this program's alone, and its jobs end with the block. With
    `on_demand`, one worker loads whichever of the models has work.
    """
    from .embedded.adapters import with_adapters
    from .embedded.folders import passing_folder
    from .embedded.stack import private_stack

    flags = engine_options(keywords)
    aliases = {name: model for name, model in keywords.items() if name not in ModelFlags.model_fields}
    named = {os.fspath(model): model for model in models} | aliases
    if not named:
        raise OptionError('Give `serve` a model, as in serve(chat="Qwen/Qwen3-0.6B").')
    for name, model in named.items():
        if not isinstance(model, str | os.PathLike):
            raise OptionError(f"`{name}` is no model flag, so it should name a model, and not be {model!r}.")
    served = {name: with_model(flags, os.fspath(model)) for name, model in named.items()}
    served, settings = with_adapters(served, dict(flags.lora)), read_settings()
    with (
        passing_folder(settings.data_dir) as folder,
        private_stack(_private(settings, folder, flags), progress_for(True)) as (stack, client),
    ):
        stack.load_on_demand(served, {}) if on_demand else stack.load(served)
        yield client


@contextmanager
def running(order: Order, flags: EngineOptions, settings: "Settings", progress: Progress) -> Iterator[Job]:
    """The order's job, begun or resumed on a stack of its own. Unless the block ends well, it can resume."""
    from .embedded.folders import DATABASE, STARTED, run_folder, run_name
    from .embedded.job_models import models_of
    from .embedded.stack import private_stack
    from .request_checks import check_request

    models, request = models_of(order.options.request, flags, progress.note), order.options.request
    check_request(request, settings)
    # These are left to the export, so that a run resumes after they are mended.
    request = {name: value for name, value in request.items() if name not in OutputOptions.model_fields}
    order = replace(order, options=replace(order.options, request=request))
    with run_folder(settings.data_dir, run_name(order, flags), order.options.own.restart) as folder:
        used_before = (folder / DATABASE).exists()
        if order.destination and not (folder / STARTED).exists():
            order.destination.check_free()  # as `start` will, but before the model's load
        with private_stack(_private(settings, folder, flags), progress) as (stack, client):
            from ..store import leases

            leases.release_all(stack.database)  # whoever held them is dead, or we would not have the folder
            # Asked only if there may be one, since the API takes a while to start.
            earlier = next(client.jobs(), None) if used_before else None
            if not (earlier and earlier.info.status.ended):  # or only its results remain to be written
                (stack.describe if request.get("dry_run") else stack.load_for_job)(models)
            if earlier:
                job = Job(earlier._connection, earlier.refresh().info, order, progress)
                progress.note(
                    f"Resuming: {rows_done(job.info):,} of {job.info.request_counts.total:,} rows are done."
                )
            else:
                job = client.start(order, progress)
            (folder / STARTED).touch()
            try:
                yield job
            finally:
                if job.info.refused:  # so there is nothing to resume
                    (folder / STARTED).unlink()
                elif job.info.status is Status.FAILED and not order.destination:
                    raise _unwritten(job)
        (folder / STARTED).unlink(missing_ok=True)


def _unwritten(job: Job) -> StorageError:
    """For the job's own error, whose remedy needs a service that stays."""
    assert job.info.errors
    cause = job.info.errors.data[0].message.rpartition(". The results")[0]
    return StorageError(f"{cause}. The results are kept: run it again, with `output` as well.")


def _private(settings: "Settings", folder: Path, flags: EngineOptions) -> "Settings":
    private = {"data_dir": folder, "database_url": None, "broker_url": None, "retention_days": None}
    trust = {"trust_remote_code": True} if flags.trust_remote_code else {}
    quiet = {} if "log_level" in settings.model_fields_set else {"log_level": "WARNING"}
    return settings.model_copy(update=private | trust | quiet)
