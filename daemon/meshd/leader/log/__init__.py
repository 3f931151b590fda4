"""The durable state: the ledger, and how it is written to the journal and replayed from it."""
