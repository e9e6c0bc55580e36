"""The HTTP server of the `serve` command: a local web page and its JSON API."""
