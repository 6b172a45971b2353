"""The `mslg serve` service, which runs a site unattended and provides an HTTP API, events and metrics."""
