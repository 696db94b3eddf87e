"""The `rocm-skinny` command. Commands import torch when they run, so that --help is quick."""

import typer

from rocm_skinny.cli.bench import bench
from rocm_skinny.cli.demo import demo
from rocm_skinny.cli.doctor import doctor
from rocm_skinny.cli.explain import explain
from rocm_skinny.cli.pack import pack
from rocm_skinny.cli.tune import tune

app = typer.Typer(
    help="Fast matmuls of a few tokens, for vLLM and nn.Linear.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in demo, doctor, explain, bench, tune, pack:
    app.command()(command)
