"""The routes of a model's server, one subject to a file."""

from shunter.server.routes import batch, chat, completions, control, models, socket, status, tokens

ROUTERS = tuple(
    module.router for module in (chat, completions, batch, socket, tokens, control, models, status)
)
