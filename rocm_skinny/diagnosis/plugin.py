"""Whether vLLM would load the plugin, and whether that would take anything."""

import importlib.metadata
import os

from rocm_skinny.diagnosis.finding import Finding, fault

_TOPIC, _NAME = "vLLM", "rocm_skinny"


def check_plugin() -> Finding:
    try:  # the name alone would also find a clone of vLLM in the current folder
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return Finding(_TOPIC, "not installed; `patch` and `linear` do not need it")
    if _NAME not in importlib.metadata.entry_points(group="vllm.general_plugins").names:
        advice = "Install rocm_skinny with pip, into vLLM's environment."
        return fault(_TOPIC, "would not find the plugin: it has no entry point", advice)
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and _NAME not in allowed.split(","):
        advice = f"Add {_NAME} to VLLM_PLUGINS, or unset that."
        return fault(_TOPIC, "would not load the plugin: VLLM_PLUGINS leaves it out", advice)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    try:
        from rocm_skinny.integrations.vllm import internals
        from rocm_skinny.integrations.vllm.takeover import engine_reason

        internals.loaders()
    except Exception as error:  # vLLM's own import fails in many ways
        text = f"{version} cannot be hooked into: {error}"
        return fault(_TOPIC, text, "Use a working vLLM from 0.26 to 0.36.")
    if reason := engine_reason():
        text = f"{version} would load the plugin and stay stock: {reason}"
        return Finding(_TOPIC, text, "Unset that variable to use the kernels in vLLM.")
    return Finding(_TOPIC, f"{version} would load the plugin")
