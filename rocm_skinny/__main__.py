from rocm_skinny.cli import app

app(prog_name="rocm-skinny")
