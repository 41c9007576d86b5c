"""batchyard from Python: a service over HTTP, the embedded stack, and tables in and out."""
