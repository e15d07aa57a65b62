"""Saves each Python that the tests start a second, by not scanning libraries for garbage."""

import atexit
import gc
import sys


def _is_importing_a_library():
    frame = sys._getframe()
    while frame := frame.f_back:
        code, is_main = frame.f_code, frame.f_globals.get("__name__") == "__main__"
        if code.co_name == "<module>" and "site-packages" in code.co_filename and not is_main:
            return True
    return False


def _after_collection(phase, info):
    if phase == "stop" and info["generation"] and _is_importing_a_library():
        gc.freeze()


gc.callbacks.append(_after_collection)
atexit.register(gc.freeze)
