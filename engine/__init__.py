"""Tokens in, results out. Imports nothing else of batchyard."""
