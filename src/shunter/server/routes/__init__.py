"""The routes of a model's server, one subject to a file."""

from shunter.server.routes import (
    batch,
    chat,
    completions,
    control,
    messages,
    models,
    responses,
    socket,
    status,
    systemone,
    tokens,
)

ROUTERS = tuple(
    module.router
    for module in (
        chat,
        responses,
        messages,
        completions,
        batch,
        socket,
        systemone,
        tokens,
        control,
        models,
        status,
    )
)
