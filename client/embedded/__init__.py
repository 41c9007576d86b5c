"""The whole service as child processes of this one."""
