from tokenlane.cli import app

app(prog_name="tokenlane")
