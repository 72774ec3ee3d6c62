"""The HTTP API that the page uses, mounted at `/api`."""
