"""Tells an exception that a signal handler raised from one that a tool raised.

Job runners enforce time limits, and servers exit, by raising from a signal handler. That exception
surfaces in whatever code is running, and is meant for the application, not for the model.
"""

import threading


def raised_by_signal(error: BaseException) -> bool:
    """Whether `error` came out of a signal handler."""
    if isinstance(error, KeyboardInterrupt):  # the default handler is in C, and leaves no frame
        return True
    if threading.current_thread() is not threading.main_thread():
        return False
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        interrupted, entry = entry.tb_frame, entry.tb_next
        # A handler is the one kind of function that is passed the very frame that calls it.
        for value in entry.tb_frame.f_locals.values():
            given = value[-1] if type(value) is tuple and value else value
            if given is interrupted:
                return True
    return False
