"""`shunter list`."""

from typing import Annotated

from rich.console import Console
from rich.table import Column, Table

from shunter.checkpoints import CATALOGUE
from shunter.checkpoints.inventory import take_inventory
from shunter.cli.flags import flag
from shunter.cli.logs import one_line
from shunter.models import find_family
from shunter.progress import in_units


def command(
    on_disk: Annotated[
        bool, flag("--on-disk", help="Leave out the models that only have a short name.")
    ] = False,
) -> None:
    """List the models that have a short name, and those that are on disk."""
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 400  # One line for each model, for grep.
    if not on_disk:
        _print_catalogue(console)
    _print_inventory(console)


def _print_catalogue(console: Console) -> None:
    table = Table(
        Column("Name", no_wrap=True, style="bold"),
        Column("Parameters", justify="right", no_wrap=True),
        "Description",
        Column("Repository", overflow="fold"),
        box=None,
        pad_edge=False,
    )
    for name, entry in CATALOGUE.items():
        table.add_row(name, entry.parameters, entry.description, entry.current_repository())
    console.print(table)
    console.print("\nA hub id, a folder or a GGUF file of a supported family works too.\n")


def _print_inventory(console: Console) -> None:
    """Names are never wrapped, so that they can be copied."""
    inventory = take_inventory(find_family)
    rows = [(one_line(each.name), in_units(each.size), each.note) for each in inventory.models]
    width = max((len(name) for name, _, _ in rows), default=0)
    if rows:
        console.print(f"{'On disk':{width}}  {'Size':>8}\n", style="bold", soft_wrap=True, end="")
    for name, size, note in rows:
        console.print(f"{name:{width}}  {size:>8}  {note}".rstrip(), soft_wrap=True)
    total = f"The cache takes {in_units(inventory.size)}, in {inventory.folder}."
    nothing = "No model is on disk: `shunter pull MODEL` fetches one."
    console.print(f"\n{total}" if rows else nothing, soft_wrap=True)
    if inventory.others:
        others = one_line(", ".join(inventory.others))
        console.print(f"These hold no weights that Shunter runs: {others}.", soft_wrap=True)
