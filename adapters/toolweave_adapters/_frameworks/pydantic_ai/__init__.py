"""What the capability for pydantic-ai is made of."""
