from quillax.cli import run

run()
