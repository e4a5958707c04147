"""SSL contexts: the trusted roots, and a target's own CA and client certificate."""

import os
import ssl
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from stillsane.config.schema.target import WebTarget
from stillsane.config.secrets import Secrets
from stillsane.core.errors import CallError, Cause, StillsaneError
from stillsane.redaction.patterns import VARIABLE


@cache
def get_default_context() -> ssl.SSLContext:
    try:
        return _create_context()
    except OSError as error:
        problem = f"The file that SSL_CERT_FILE names cannot be used: {error.strerror}."
        raise CallError(Cause.DENIED, problem, "Name a file of PEM certificates, or unset it.") from None


def create_target_context(target: WebTarget, secrets: Secrets) -> ssl.SSLContext | None:
    """Return None if `target` configures no certificates."""
    settings = {
        key: value for key in ("ca_cert", "client_cert", "client_key") if (value := getattr(target, key))
    }
    if not settings:
        return None

    def reject_encrypted_key() -> str:
        problem = f"The private key of target `{target.name}` is encrypted with a password."
        raise StillsaneError(problem, "Decrypt it with `openssl pkey -in KEY -out DECRYPTED`.")

    # `ssl` loads a client certificate only from files.
    with TemporaryDirectory(prefix="stillsane-") as temp_directory:
        paths = {
            key: _resolve_pem_path(target, key, value, secrets, Path(temp_directory))
            for key, value in settings.items()
        }
        try:
            context = _create_context()
            if "ca_cert" in paths:
                context.load_verify_locations(paths["ca_cert"])
            if "client_cert" in paths:
                context.load_cert_chain(paths["client_cert"], paths.get("client_key"), reject_encrypted_key)
        except OSError as error:
            reason = getattr(error, "reason", None) or error.strerror
            raise StillsaneError(
                f"The certificates of target `{target.name}` cannot be used: {reason}.",
                f"Check {', '.join(f'`{key}`' for key in paths)}. Each must be PEM, and `client_cert` needs "
                "its own key. Convert a .p12 or .pfx with `openssl pkcs12 -nodes -in FILE -out client.pem`.",
            ) from None
    return context


def _resolve_pem_path(
    target: WebTarget, key: str, raw_value: str, secrets: Secrets, temp_directory: Path
) -> Path:
    """Return the path in `raw_value`, or write the PEM text in its variable to `temp_directory`."""
    variable = VARIABLE.fullmatch(raw_value)
    if variable and "-----BEGIN" in (pem := secrets.get_optional(variable[1])):
        # A variable that was set on one line has escaped line breaks.
        (temp_directory / key).write_text(pem.replace("\\n", "\n") + "\n", encoding="utf-8")
        return temp_directory / key
    path = target.config_directory / os.path.expanduser(secrets.expand_variables(raw_value))  # noqa: PTH111 (never raises)
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        raise StillsaneError(
            f"The `{key}` of target `{target.name}` is {raw_value}, and there is no such file.",
            "Give a path that is relative to the config's directory, or a variable that holds the PEM text.",
        )
    return path


def _create_context() -> ssl.SSLContext:
    file, directory = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    if ssl.get_default_verify_paths().cafile:
        # truststore would parse this same bundle again for every connection, which skews latency.
        context = ssl.create_default_context()
    elif file or directory:
        context = ssl.create_default_context(cafile=file or None, capath=directory or None)
    else:
        import truststore

        context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # Verify as curl does. Strict mode rejects a CA from plain `openssl req -x509`, which has no keyUsage.
    context.verify_flags = (context.verify_flags | ssl.VERIFY_X509_PARTIAL_CHAIN) & ~ssl.VERIFY_X509_STRICT
    return context
