"""What commands read: a job's options, files of items, fleet files and standard input."""
