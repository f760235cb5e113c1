"""Runs `hf-autotp` as `python -m hf_autotp`, which is the form that launchers take."""

from hf_autotp.cli import app

app(prog_name="hf-autotp")
