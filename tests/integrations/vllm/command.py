"""vLLM's own command, with what `engine` supplies where there is no GPU."""

# At the top, since the engine's process imports this module again.
import tests.integrations.vllm.engine  # noqa: F401

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
