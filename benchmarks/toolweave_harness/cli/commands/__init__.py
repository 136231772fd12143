"""One module per command. Its function `command` is the command, and the module gives its name."""
