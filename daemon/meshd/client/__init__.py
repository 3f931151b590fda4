"""The Python API, which the commands are also built on.

`blocking` wraps `async_client` and `async_job`. A job goes out through `builder`, `upload`, `session` and
`connection`, and comes back through `results` and `download`.
"""
