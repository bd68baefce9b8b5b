"""One module for each subcommand. It exposes a function named `command`."""
