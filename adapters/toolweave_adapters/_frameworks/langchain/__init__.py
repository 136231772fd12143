"""What LangGraph's tool node and LangChain's middleware are made of."""
