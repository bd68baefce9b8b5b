"""What the server and the router share: listening, guards, bodies, errors and streams."""
