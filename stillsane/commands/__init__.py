"""The use cases. The CLI and the Action are thin fronts over these."""
