"""The caption server. Only `deployment` imports Ray: the rest is a plain ASGI application."""
