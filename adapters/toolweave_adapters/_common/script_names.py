"""How a script is recognised, for code that must do so without the `scripts` extra."""

RUN_SCRIPT = "run_script"
"""The name of the tool that runs a script."""

ID_PREFIX = "script-"
"""What a script's id has before the id of its batch."""


def is_script(id: object) -> bool:
    """Whether an id is a script's, which `Session.resume` takes, rather than a batch's."""
    return isinstance(id, str) and id.startswith(ID_PREFIX)
