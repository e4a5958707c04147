"""One Report, laid out for the terminal, Markdown, JSON, HTML and SVG."""
