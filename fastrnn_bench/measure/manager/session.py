"""Opens a run: makes its plan and locks its folder. A new run starts from options, a resumed one from its run.json."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fastrnn_bench.errors import InputError
from fastrnn_bench.measure.manager.machine import current_commit, describe_machine, has_uncommitted_changes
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
def new_run(flags: Options, config: Config | None, command: str, slurm: str = "") -> Iterator[tuple[Plan, RunFolder]]:
    """With `slurm`, the name of a partition, the machine is not known until a job has described its own."""
    plan = make_plan(flags, config, remote=bool(slurm))
    now = datetime.now(UTC).replace(microsecond=0)
    description = {
        "run_id": new_run_id(now),
        "timestamp": format_timestamp(now),
        "commit": current_commit(),
        "uncommitted_changes": has_uncommitted_changes(),
        "command": command,
        "options": _as_config(plan),
        **({"machine": {}, "slurm": slurm} if slurm else {"machine": describe_machine(plan.device, plan.plugins)}),
    }
    path = Path(plan.out or f"results/{description['run_id']}")
    with locked(path):
        folder = RunFolder(path, description, _blank_rows(plan, description))
        folder.create()
        yield plan, folder


@contextmanager
def resumed_run(flags: Options, config: Config | None, slurm: str = "") -> Iterator[tuple[Plan, RunFolder]]:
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
        plan = make_plan(given.only(CHANGEABLE_ON_RESUME), recorded, remote=bool(slurm))
        if config or given.explicit - {"out", *CHANGEABLE_ON_RESUME}:
            device = Options.of(device=given.device or str(plan.device)) if slurm else Options()
            old, new = map(_fixed_options, (plan, make_plan(flags | device, config, remote=bool(slurm))))
            _require_same(old, new, old | new, path)
        if slurm:
            description["slurm"] = slurm
        else:
            _require_same(description["machine"], describe_machine(plan.device), MACHINE_COLUMNS, path)
            if description["commit"] and (commit := current_commit()):
                _require_same(description, {"commit": commit}, ["commit"], path)
                if not description["complete"] and has_uncommitted_changes():
                    description["uncommitted_changes"] = True  # the remaining rows will not be the commit's own
        folder = RunFolder(path, description, _blank_rows(plan, description))
        folder.reopen()
        yield plan, folder


def _as_config(plan: Plan) -> dict[str, Any]:
    """The plan in the form of a config file, with every default written out."""
    plugins = {"plugin": [os.path.relpath(plugin) for plugin in plan.plugins]} if plan.plugins else {}
    cases = [{"name": name, **options.as_table()} for name, options in plan.cases.items()]
    return {"device": str(plan.device), **plugins, "case": cases}


def _fixed_options(plan: Plan) -> dict[str, Any]:
    """The options that a resumed run must keep, under the names that an error shows."""
    options = {
        f"{key} of {name}" if name else key: value
        for name, case in plan.cases.items()
        for key, value in case.as_table().items()
        if key != "timeout"
    }
    return {"device": str(plan.device), **options}


def _require_same(old: dict[str, Any], new: dict[str, Any], names: Iterable[str], path: Path) -> None:
    for name in names:
        if old.get(name) != new.get(name):
            raise InputError(f"cannot resume {path}: its {name} is {old.get(name)}, not {new.get(name)}")


def _blank_rows(plan: Plan, description: dict[str, Any]) -> Iterator[Row]:
    shared = {name: description[name] for name in ("run_id", "timestamp", "commit")}
    shared |= {name: description["machine"].get(name, "unknown") for name in MACHINE_COLUMNS}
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
