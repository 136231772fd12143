"""How providers mark the content that they fetched themselves, which is untrusted."""

FETCHED_BY_PROVIDER = (
    *("web_search_tool_result", "web_fetch_tool_result", "mcp_tool_result"),
    *("web_search_call", "mcp_call"),
)
"""The types of Anthropic's result blocks, then of OpenAI's items."""
