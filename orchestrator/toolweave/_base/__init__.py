"""The plain types and helpers that every other package uses: calls, results, errors and JSON."""
