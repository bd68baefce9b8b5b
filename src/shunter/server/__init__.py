"""HTTP, SSE and WebSocket. Each dialect is a thin adapter over one job and its deltas."""
