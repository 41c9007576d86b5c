"""What a follower may do in place of serving. This imports no torch, so each starts at once."""

import logging
import os

from batchyard.engine.model_info import ModelError


def tell_pid(pipe):
    pipe.send(os.getpid())
    pipe.recv()


def warn(pipe):
    logging.getLogger("batchyard.engine").warning("the kernel `%s` disagrees", "attend")
    tell_pid(pipe)


def refuse(pipe):
    pipe.recv()
    raise ModelError("no room on this device")


def fail(pipe):
    pipe.recv()
    raise ZeroDivisionError
