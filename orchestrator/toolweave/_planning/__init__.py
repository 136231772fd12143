"""Turns a batch's calls into jobs: their tools, arguments, references and claims."""
