"""The `http` target: its adapter, its multi-request sessions and its response readers."""
