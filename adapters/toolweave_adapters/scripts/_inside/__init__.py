"""Modules that run inside Monty, beside the script. The host reads them and never imports them."""
