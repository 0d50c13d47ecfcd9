"""The HTTP server. server.py runs it, routes.py answers, and guard.py decides who may ask."""
