"""The vLLM plugin. vLLM calls `register` in each of its processes, before any GPU is touched."""

import logging

from rocm_skinny import settings
from rocm_skinny.dispatch.table import read_named_table

# A child of vLLM's logger, which gives it vLLM's format and level.
logger = logging.getLogger("vllm.rocm_skinny")


def register() -> None:
    """Hook into model loading, or say why not. Safe to call twice."""
    # In 0.26, one of the server's imports sets the root logger to errors only.
    if (ours := logging.getLogger("rocm_skinny")).level == logging.NOTSET:
        ours.setLevel(logging.WARNING)
    # A misspelt switch or a damaged table stops the start here, before the weights load.
    if settings.enabled():
        settings.check()
        read_named_table()
    try:
        from rocm_skinny.integrations.vllm import hooks

        hooks.install()
    except ImportError as error:
        logger.warning("rocm_skinny cannot hook into this vLLM and leaves it stock: %s", error)
