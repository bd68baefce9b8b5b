"""Many engines behind one address. Each folder imports only those listed after it.

    launch       starts engines, as child processes or on Ray
    relay        takes a request to an engine, and to another if that one dies
    discovery    finds the engines, and checks which of them are alive
    routing      chooses an engine, by its load and by what it has cached

The router loads no weights. Everything runs on one event loop, except tokenising.
"""
