"""The HTTP client, TLS, authentication and retries."""
