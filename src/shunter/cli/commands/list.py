"""`shunter list`."""

from rich.console import Console
from rich.table import Column, Table

from shunter.checkpoints import CATALOGUE


def command() -> None:
    """List the models that have a short name."""
    table = Table(
        Column("Name", no_wrap=True, style="bold"),
        Column("Size", justify="right", no_wrap=True),
        "Description",
        Column("Repository", overflow="fold"),
        box=None,
        pad_edge=False,
    )
    for name, entry in CATALOGUE.items():
        table.add_row(name, entry.parameters, entry.description, entry.current_repository())
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = 200  # One line for each model, for grep.
    console.print(table)
    console.print("\nA hub id, a folder or a GGUF file of a supported family works too.")
