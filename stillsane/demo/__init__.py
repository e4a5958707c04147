"""A silent model change and its catch, played out against a local provider."""
