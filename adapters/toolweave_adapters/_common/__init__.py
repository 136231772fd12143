"""What provider formats, agent frameworks and MCP share: tool definitions and result text."""
