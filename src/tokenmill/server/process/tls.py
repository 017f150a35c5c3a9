"""The `--ssl-*` flags as a context, which is made before the model loads."""

import ssl
from pathlib import Path
from typing import NoReturn

from tokenmill.errors import ConfigError
from tokenmill.server.options import ServerOptions


def tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    if options.ssl_certfile is None:
        return None
    for path in filter(None, (options.ssl_certfile, options.ssl_keyfile, options.ssl_ca_certs)):
        try:
            Path(path).open("rb").close()
        except OSError as error:  # OpenSSL would not say which file it missed.
            raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, _refuse_password)
    except ssl.SSLError as error:
        raise ConfigError(
            "--ssl-certfile and --ssl-keyfile must be a certificate and its private key, in PEM: "
            f"{error}"
        ) from None
    if options.ssl_ca_certs:
        try:
            context.load_verify_locations(options.ssl_ca_certs)
        except ssl.SSLError as error:
            raise ConfigError(f"--ssl-ca-certs must hold certificates in PEM: {error}") from None
    return context


def _refuse_password() -> NoReturn:
    raise ConfigError("the TLS key is encrypted; give --ssl-keyfile one without a passphrase")
