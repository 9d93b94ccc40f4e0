"""Jobs for the decoding processes, which import them by this module's name."""

import os


def count_to(end, file, num_skipped):
    for number in range(num_skipped, end):
        yield number, os.getpid()


def spin(started, file, num_skipped):
    started.write_text(str(os.getpid()))
    while True:
        pass


def crash(file, num_skipped):
    os._exit(139)
