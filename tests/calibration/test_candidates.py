import pytest

from rocm_skinny.arch import ARCHITECTURES, Gpu
from rocm_skinny.calibration.candidates import all_tiles, few_tiles
from rocm_skinny.dispatch.database import Database
from rocm_skinny.dispatch.rules import rule_tile
from rocm_skinny.dispatch.table import SKINNY_STEPS, Stamp, steps_of
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.variant import Variant
from rocm_skinny.tuning.cases import MODELS
from rocm_skinny.tuning.workload import model_workloads

GPUS = [name for name, arch in ARCHITECTURES.items() if arch.backend != "interpreter"]


def database_for(name):
    gpu = Gpu(name, ARCHITECTURES[name].usual_compute_units)
    return Database(gpu, Stamp("some GPU", name, gpu.compute_units, "", "", 1))


@pytest.mark.parametrize("name", [name for name in GPUS if name.startswith("gfx")])
@pytest.mark.parametrize("tokens", range(2, 6))
def test_amd_candidates_include_as_many_rows_as_tokens(name, tokens):
    problem, database = Problem(tokens, 4096, 4096), database_for(name)
    for tiles in few_tiles(problem, database), all_tiles(problem, database.arch):
        assert any(tile.body == "wave" and tile.rows >= tokens for tile in tiles)


@pytest.mark.parametrize("name", GPUS)
def test_an_8b_model_compiles_few_variants_and_always_the_rules(name):
    database, variants = database_for(name), set()
    for matmul in model_workloads("", MODELS["llama-3.1-8b"].tensors())[0].calls:
        for problem in (Problem(tokens, *matmul.shape) for tokens in SKINNY_STEPS):
            if rule := rule_tile(problem, database.gpu):
                tiles = few_tiles(problem, database)
                assert rule in tiles
                variants |= {Variant.of(tile, problem, database.arch) for tile in tiles}
    assert len(variants) <= 48


@pytest.mark.parametrize("name", ["sm90", "gfx1151", "gfx942"])
@pytest.mark.parametrize("in_features", [8, 1001, 4096])
def test_a_sweep_has_tiles_for_every_token_count(name, in_features):
    for tokens in steps_of("dense"):
        assert len(all_tiles(Problem(tokens, 64, in_features), ARCHITECTURES[name])) > 2
