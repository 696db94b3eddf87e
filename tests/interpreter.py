"""Spare Triton's interpreter about half its time.

It patches `triton.language` for each launch, and then again for each call of a helper, which
changes nothing more. Here a launch patches once for each module that its helpers come from.
"""

from triton.runtime import interpreter


def patch_once_for_each_launch():
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        if id(function.__globals__) not in patched:
            patched.add(id(function.__globals__))
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
