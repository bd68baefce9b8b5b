"""Many engines behind one address.

    discovery -> fleet -> watcher      which engines exist, and which of them are alive
    events -> index                    what each one has cached
    app -> readers -> policies         where a request should go
    relay -> sse -> replay             taking it there, and elsewhere if that engine dies

It loads no weights. Everything runs on one event loop, except tokenising.
"""
