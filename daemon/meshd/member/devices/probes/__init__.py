"""A probe for each vendor of devices.

Probes run in child processes. To keep those small, this package imports only the standard library and
`meshd_protocol.tpu`. To add a vendor, subclass `base.Probe` in a file of its own and list it in `registry`.
"""
