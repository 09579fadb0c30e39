"""The settings of a model's HTTP deployment, and the rule that only loopback needs no token."""

import re
from ipaddress import ip_address
from typing import Self

from pydantic import Field, SecretStr, field_validator, model_validator

from ticrl.config_base import BaseConfig
from ticrl.data.decoders.base import MAX_PAGES

TOKEN_VARIABLE = "TICRL_TOKEN"
_MIN_TOKEN_LENGTH = 16


class DeploymentConfig(BaseConfig):
    """The arguments of `ticrl.deploy` that describe the server. They are documented there."""

    host: str
    port: int = Field(ge=0, le=65535)
    token: SecretStr | None
    replicas: int = Field(ge=1)
    max_batch_size: int = Field(ge=1)
    max_upload_mb: float = Field(gt=0)
    max_pages: int = Field(ge=1, le=MAX_PAGES)
    timeout: float = Field(gt=0)

    @property
    def is_loopback(self) -> bool:
        return ip_address(self.host).is_loopback

    @property
    def max_requests_per_replica(self) -> int:
        """Two batches, so that one is decoded while the model runs the other."""
        return 2 * self.max_batch_size

    @field_validator("host")
    @classmethod
    def _normalize_host(cls, host: str) -> str:
        # Other names are rejected, so that the address that is validated is the one that is bound.
        return "127.0.0.1" if host == "localhost" else str(ip_address(host))

    # On the model, because the error of a field would quote the token.
    @model_validator(mode="after")
    def _validate_token(self) -> Self:
        if self.token is None:
            if not self.is_loopback:
                raise ValueError(
                    f"host {self.host} is not a loopback address, so it requires a token. "
                    f"Set {TOKEN_VARIABLE}, for example to the output of `openssl rand -hex 32`"
                )
        elif not re.fullmatch(f"[!-~]{{{_MIN_TOKEN_LENGTH},}}", self.token.get_secret_value()):
            raise ValueError(
                f"The token ({TOKEN_VARIABLE}) must have at least {_MIN_TOKEN_LENGTH} ASCII "
                "characters, and no spaces"
            )
        return self
