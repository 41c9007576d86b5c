"""How data sets spread one request over a row's columns, and how it is put together again."""
