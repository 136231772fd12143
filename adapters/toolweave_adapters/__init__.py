"""Provider formats and integrations for toolweave."""
