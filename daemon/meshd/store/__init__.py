"""What a fleet keeps in JetStream: its five streams, and one API for blobs."""
