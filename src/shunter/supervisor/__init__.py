"""Several models behind one port: a router that starts and stops its own engines.

    app          the routes that concern all models, with `metrics`
    relay        an engine's own routes, handed to the model that `selection` finds
    supervisor   keeps the processes in step with the requests
    placement    the arithmetic: each model's memory and threads, and who makes way
    model        what is known of a model, loaded or not
    child        one life of one model's process
    description  what that process says of its model, before it reads any weights

It decides only which models are in memory. Each engine batches and orders its own requests.
Everything runs on one event loop.
"""
