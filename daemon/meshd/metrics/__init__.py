"""The optional Prometheus endpoint."""
