"""`rocm-skinny pack`"""

from typing import Annotated

import typer

from rocm_skinny.cli.machine import check_environment, failing_on_the_gpus_errors
from rocm_skinny.cli.output import failing_on, print_table, say
from rocm_skinny.tuning.checkpoint import weight_files

_HEADINGS = "layer", "count", "MiB", "packed", "escapes", "in a row", "at most", "on H100"


def pack(
    model: Annotated[str, typer.Argument(help="A folder, a safetensors file or a hub name.")],
) -> None:
    """Show what lossless packing would gain on a checkpoint, and verify it. Writes nothing."""
    check_environment("pack")
    with failing_on():
        files = weight_files(model)
    import torch

    from rocm_skinny.tuning.packability import Tally, tally_checkpoint, tensor_bytes

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with failing_on_the_gpus_errors():
        kinds, total = tally_checkpoint(files, device), Tally()
    for tally in kinds.values():
        total.add(tally)
    rows = [
        [
            kind,
            str(tally.layers),
            f"{tally.dense_bytes / 2**20:.1f}",
            f"{tally.packed_bytes / tally.dense_bytes:.1%}",
            f"{tally.escapes / tally.weights:.4%}",
            str(tally.most_in_a_row),
            f"{tally.gain_at_most:.2f}x",
            f"{tally.gain_on_h100:.2f}x",
        ]
        for kind, tally in [*kinds.items(), ("all", total)]
    ]
    print_table("The linear layers as packed12", _HEADINGS, rows)
    for kind, tally in kinds.items():
        for reason, count in tally.reasons.items():
            say(f"{count} of {kind} stay dense: {reason}")
    if packed := total.layers - total.reasons.total():
        say(f"{packed} of {total.layers} weights pack, and each unpacks to the same bits.")
    others = (sum(map(tensor_bytes, files)) - total.dense_bytes) / 2**20
    say(f"Left out: {others:.1f} MiB of other tensors, such as experts, vision, embeddings.")
    say("A head that is tied to the embedding is in the table, but `patch` leaves it dense.")
    say("The last two columns are projected gains over the dense kernels, at one token.")
