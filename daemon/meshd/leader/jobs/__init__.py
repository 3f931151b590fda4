"""A job's course, and what is particular to gangs, services, models and pipelines."""
