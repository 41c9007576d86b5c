"""The commands. They import the service late, so that `--help` answers at once."""
