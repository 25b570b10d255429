"""`bench list`."""

from typing import Any

import click

from fastrnn_bench.cli.flags import device_flag, given_flags, plugin_flag
from fastrnn_bench.measure.planning.config import preset_summary, presets


@click.command("list")
@device_flag
@plugin_flag
def list_command(**values: Any) -> None:
    """Show groups, models and presets, and what cannot run here."""
    flags = given_flags(values)

    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from fastrnn_bench.measure.planning.plan import find_device
    from fastrnn_bench.models import registry
    from fastrnn_bench.models.plugins import load_plugins

    device = find_device(flags.device)
    load_plugins(flags.plugin)
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    for group in registry.groups():
        table.add_row(Text(f"Group {group}", style="bold"))
        for model in registry.models().values():
            if model.group == group:
                about = Text(model.summary)
                if model.on_request:
                    about.append("\nRuns only with --models or --group all.", style="dim")
                if model.replaces:
                    about.append(f"\nRuns with --models, or for {model.replaces} if TorchScript is gone.", style="dim")
                if model.workload.reference is None:
                    about.append("\nUnchecked: it only has to be finite.", style="dim")
                if model.workload.caveat:
                    about.append(f"\nDoes less work: it {model.workload.caveat}.", style="dim")
                if reason := model.unavailable(device):
                    about.append(f"\nCannot run here: {reason}.", style="yellow")
                table.add_row(Text(f"  {model.name}"), about)
        table.add_row()
    table.add_row(Text("Presets", style="bold"))
    for name, path in presets().items():
        table.add_row(Text(f"  {name}"), Text(preset_summary(path)))
    Console().print(table)
