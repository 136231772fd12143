"""How a script is recognised, for code that must do so without the `scripts` extra."""

RUN_SCRIPT = "run_script"
"""The name of the tool that runs a script, and of the driver in a paused script's record."""
