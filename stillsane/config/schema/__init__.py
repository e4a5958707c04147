"""The pydantic models of a config file."""
