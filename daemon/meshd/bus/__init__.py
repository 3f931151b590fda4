"""The only package that knows NATS."""
