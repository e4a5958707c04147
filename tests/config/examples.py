"""A small valid config that tests add lines to."""

KEY = "sk-test-4f9a7c2e81b3d605"


def build_config(target="", probe="", top=""):
    """One line each. `target` lands on line 5, `probe` on line 9 and `top` on line 10."""
    return f"""\
targets:
  - name: prod
    base_url: http://127.0.0.1:9/v1
    model: small
    {target}
probes:
  - id: greet
    prompt: Say hello
    {probe}
{top}
"""


def build_http_config(target="", probe=""):
    return build_config(target, probe).replace("model: small", "type: http")
