"""All that differs between asyncio and trio, and all that crosses between threads."""
