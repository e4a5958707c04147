"""The GitHub Action: maps its inputs to commands, and their reports to outputs, issues and comments."""
