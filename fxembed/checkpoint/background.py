"""Work that goes on in a thread, one piece at a time. The interpreter waits for it before it exits."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

_NAME = "fxembed.save"


def start(work: Callable[[], None]) -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # other ranks count on it, so it cannot be cancelled

    def run() -> None:
        try:
            work()
        except BaseException as error:  # it may be that nobody asks the future
            logging.getLogger("fxembed").error("fxembed: a save in the background has failed: %r", error)
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, name=_NAME, daemon=False).start()
    return future


def wait() -> None:
    for thread in threading.enumerate():
        if thread.name == _NAME and thread is not threading.current_thread() and thread.is_alive():
            thread.join()
