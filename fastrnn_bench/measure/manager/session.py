"""Opens a run: makes its plan and locks its folder. A new run starts from options, a resumed one from its run.json."""

import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fastrnn_bench.errors import InputError
from fastrnn_bench.measure.manager.machine import (
    current_commit,
    describe_machine,
    has_uncommitted_changes,
    packages_digest,
)
from fastrnn_bench.measure.planning.config import Config, combined_options, parse_config
from fastrnn_bench.measure.planning.options import CHANGEABLE_ON_RESUME, Options
from fastrnn_bench.measure.planning.plan import Plan, make_plan
from fastrnn_bench.models import registry
from fastrnn_bench.results.folder import MACHINE_COLUMNS, RUN, RunFolder, locked, read_description
from fastrnn_bench.results.schema import Row
from fastrnn_bench.results.write import format_timestamp


def new_run_id(now: datetime | None = None) -> str:
    return f"{now or datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


@contextmanager
def new_run(flags: Options, config: Config | None, command: str) -> Iterator[tuple[Plan, RunFolder]]:
    plan = make_plan(flags, config)
    now = datetime.now(UTC).replace(microsecond=0)
    description = {
        "run_id": new_run_id(now),
        "timestamp": format_timestamp(now),
        "commit": current_commit(),
        "uncommitted_changes": has_uncommitted_changes(),
        "command": command,
        "options": _as_config(plan),
        "machine": describe_machine(plan.device) | ({"packages": packages_digest()} if plan.plugins else {}),
    }
    path = Path(plan.out or f"results/{description['run_id']}")
    with locked(path):
        folder = RunFolder(path, description, _blank_rows(plan, description))
        folder.create()
        yield plan, folder


@contextmanager
def resumed_run(flags: Options, config: Config | None) -> Iterator[tuple[Plan, RunFolder]]:
    """The run's options may be left out or repeated. Only the timeout and the plugins' paths may change."""
    given = combined_options(config, flags)
    if given.out is None:
        raise InputError("--resume needs --out, naming the run folder to finish")
    path = Path(given.out)
    if not (path / RUN).exists():
        raise InputError(f"there is no run to resume in {path}")

    with locked(path):
        description = read_description(path)
        recorded = parse_config(description["options"])
        plan = make_plan(given.only(CHANGEABLE_ON_RESUME), recorded)
        if config or given.explicit - {"out", *CHANGEABLE_ON_RESUME}:
            require_same_options(_as_config(plan), _as_config(make_plan(flags, config)), path)
        _require_same(description["machine"], describe_machine(plan.device), MACHINE_COLUMNS, path)
        if description["commit"] and (commit := current_commit()):
            _require_same(description, {"commit": commit}, ["commit"], path)
            if (
                not description["complete"] and has_uncommitted_changes()
            ):  # the remaining rows will not be the commit's own
                description["uncommitted_changes"] = True
        folder = RunFolder(path, description, _blank_rows(plan, description))
        folder.reopen()
        yield plan, folder


def repeated_run(run: Path, out: str, plugins: Sequence[str]) -> AbstractContextManager[tuple[Plan, RunFolder]]:
    """A new run in `out` with the options of a finished one. `plugins`, if given, replace the recorded paths."""
    flags = Options.of(out=out, plugin=tuple(plugins)) if plugins else Options.of(out=out)
    return new_run(flags, parse_config(read_description(run)["options"]), command="")


def _as_config(plan: Plan) -> dict[str, Any]:
    """The plan in the form of a config file, with every default written out."""
    plugins = {"plugin": [os.path.relpath(plugin) for plugin in plan.plugins]} if plan.plugins else {}
    cases = [{"name": name, **options.as_table()} for name, options in plan.cases.items()]
    return {"device": str(plan.device), **plugins, "case": cases}


def require_same_options(recorded: dict[str, Any], asked: dict[str, Any], path: Path) -> None:
    """Both are in the form that run.json has."""
    old, new = _fixed_options(recorded), _fixed_options(asked)
    _require_same(old, new, old | new, path)


def _fixed_options(config: dict[str, Any]) -> dict[str, Any]:
    """The options that a resumed run must keep, under the names that an error shows."""
    options = {
        f"{key} of {case['name']}" if case["name"] else key: value
        for case in config["case"]
        for key, value in case.items()
        if key not in ("name", "timeout")
    }
    return {"device": config["device"], **options}


def _require_same(old: dict[str, Any], new: dict[str, Any], names: Iterable[str], path: Path) -> None:
    for name in names:
        if old.get(name) != new.get(name):
            raise InputError(f"cannot resume {path}: its {name} is {old.get(name)}, not {new.get(name)}")


def _blank_rows(plan: Plan, description: dict[str, Any]) -> Iterator[Row]:
    shared = {name: description[name] for name in ("run_id", "timestamp", "commit")}
    shared |= {name: description["machine"][name] for name in MACHINE_COLUMNS}
    for task in plan.tasks:
        model = registry.models()[task.model]
        yield Row(
            **shared,
            **task.columns,
            group=model.group,
            baseline=registry.available_baseline(model.workload.baseline_at(task.case)),
            case_name=task.case_name,
            caveat=model.workload.caveat_at(task.case),
        )
