"""The `rocm-skinny` command. Commands import torch when they run, so that --help is quick."""

import typer

from rocm_skinny.cli.bench import bench
from rocm_skinny.cli.demo import demo
from rocm_skinny.cli.explain import explain

app = typer.Typer(
    help="Fast matmuls of a few tokens, for vLLM and nn.Linear.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in demo, explain, bench:
    app.command()(command)
